import contextlib
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build/bin"


def blockscale(*arguments, **options):
    command = [BIN / "blockscale", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def succeeds(*arguments, **options):
    result = blockscale(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


class Server:
    def __init__(self, process, log):
        self.process = process
        self.log = log
        words = process.stdout.readline().split()
        assert words, log.read_text()
        self.address, self.metrics_address = words[2], words[5]

    def metrics(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{self.metrics_address}/metrics").read().decode()


@pytest.fixture
def start_server(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*flags):
            log = tmp_path_factory.mktemp("server") / "log"
            command = [BIN / "blockscale-server", *flags]
            for flag in {"--listen", "--metrics-listen"} - set(flags):
                command += [flag, "127.0.0.1:0"]
            errors = stack.enter_context(log.open("w"))
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
            )
            stack.callback(process.kill)
            return Server(process, log)

        yield start


@pytest.fixture
def server(start_server):
    return start_server("--device", "cpu")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def weights():
    tensors = {
        "w": normal(3, 40, 70, dtype=np.float16),
        "v": normal(50, 70),
        "bias": normal(70),
        "steps": np.arange(6).reshape(2, 3),
    }
    save_file(tensors, "in.safetensors", {"format": "pt"})
    return tensors
