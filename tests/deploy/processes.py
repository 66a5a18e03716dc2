"""Finds and runs the programs that the deployment and packaging tests need."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
CHART = ROOT / "deploy/chart"
FOLDERS = [BUILD / "bin", BUILD / "tools/kubernetes/bin", BUILD / "tools/prometheus/usr/bin"]
PATH = os.pathsep.join([*map(str, FOLDERS), os.environ["PATH"]])
# Nothing here may lead Helm or a client to a real cluster.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("HELM_", "KUBE", "BLOCKSCALE_"))
} | {"PATH": PATH, "KUBECONFIG": os.devnull}


def need(*tools):
    for tool in tools:
        if not shutil.which(tool, path=PATH):
            give_up = pytest.fail if "CI" in os.environ else pytest.skip
            give_up(f"{tool} is missing; see scripts/deploy-tools")


def run(*command, env=None, timeout=300, **options):
    return subprocess.run(
        list(map(str, command)),
        env=ENVIRONMENT | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextlib.contextmanager
def running(log, *command, env=None):
    with (
        log.open("w") as file,
        subprocess.Popen(
            list(map(str, command)), env=ENVIRONMENT | (env or {}), stdout=file, stderr=file
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def fetch(request, tls=None):
    direct = urllib.request.ProxyHandler({})
    opener = urllib.request.build_opener(direct, urllib.request.HTTPSHandler(context=tls))
    with opener.open(request, timeout=60) as reply:
        return reply.read().decode()


def eventually(condition, explain=str):
    """The first true result of `condition`. A refused connection counts as false."""
    deadline = time.monotonic() + 45
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        time.sleep(0.05)
    pytest.fail(f"it never happened: {explain()}")


def self_signed(folder, name):
    """The keys of a TLS Secret, for a certificate that is its own CA."""
    key, certificate = folder / f"{name}.key", folder / f"{name}.crt"
    output_of(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048"),
        *("-nodes", "-keyout", key, "-out", certificate, "-subj", f"/CN={name}"),
        *("-addext", f"subjectAltName=DNS:{name},IP:127.0.0.1"),
    )
    text = certificate.read_text()
    return {"tls.key": key.read_text(), "tls.crt": text, "ca.crt": text}
