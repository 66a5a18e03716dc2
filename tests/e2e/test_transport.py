"""The command line's ways to a server: shared memory, lists and names."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import BIN, eventually, normal, succeeds
from safetensors.numpy import save_file

QUANTIZE = ["quantize", "large", "--format", "nvfp4", "--force", "-o"]


@pytest.fixture
def large():
    save_file({"w": normal(4096, 2048, dtype=np.float16)}, "large")


def quantize_calls(server):
    return server.metric("requests_total", method="Quantize")


def test_the_private_server_gives_the_same_bytes_as_a_list(large, start_server):
    servers = [start_server("--device", "cpu") for _ in range(2)]
    succeeds(*QUANTIZE, "private")
    succeeds(*QUANTIZE, "listed", "--server", ",".join(server.address for server in servers))
    assert Path("private").read_bytes() == Path("listed").read_bytes()
    assert all(map(quantize_calls, servers))


def test_every_address_of_a_name_gets_bands(large, start_server):
    first = start_server("--device", "cpu")
    port = first.address.split(":")[1]
    second = start_server("--device", "cpu", "--listen", f"127.0.0.2:{port}")
    Path("hosts").write_text("127.0.0.1 pods\n127.0.0.2 pods\n127.0.0.3 pods\n")
    names = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": "hosts"}
    succeeds(*QUANTIZE, "q", "--server", f"pods:{port}", env=os.environ | names)
    assert quantize_calls(first) and quantize_calls(second)


def test_a_client_killed_in_mid_call_leaves_no_region(server):
    load = [BIN / "blockscale-load", "--server", server.address, "--op", "quantize"]
    load += ["--format", "mxfp8", "--shape", "4096x4096", "--transport", "shared"]
    with subprocess.Popen([*load, "--duration", "60s"]) as client:
        try:
            eventually(lambda: server.metric("regions") and quantize_calls(server))
        finally:
            client.send_signal(signal.SIGKILL)
    eventually(
        lambda: server.metric("regions") == server.metric("memory_bytes", pool="regions") == 0
    )
    assert "cpu" in succeeds("info", "--server", server.address)
