"""Servers, plain and sanitized, and clients for the stress suites. STRESS=long lengthens them."""

import json
import os
import signal
import subprocess

from conftest import BIN, ROOT, eventually

LONG = os.environ.get("STRESS") == "long"
SANITIZERS = {
    "ASAN_OPTIONS": "quarantine_size_mb=16:exitcode=99",
    "TSAN_OPTIONS": f"ignore_noninstrumented_modules=1:suppressions={ROOT}/tests/stress/tsan.supp",
}


def seconds(short, long):
    return long if LONG else short


class Rig:
    def __init__(self, build, start_server, stack):
        self.plain = build == "plain"
        self.build, self.start_server, self.stack = build, start_server, stack

    def server(self, *flags, device="cpu"):
        # The sanitizers of g++ 12 cannot map their shadow under a recent kernel's randomisation.
        program = ["setarch", "-R", BIN / f"stress-server-{self.build}"]
        if self.plain and device == "cpu":
            program = [BIN / "blockscale-server"]
        quiet = [
            "--device",
            device,
            *([] if "--log-level" in flags else ["--log-level", "warning"]),
        ]
        server = self.start_server(*quiet, *flags, program=program, env=os.environ | SANITIZERS)
        self.stack.callback(self.stop, server)
        return server

    def stop(self, server):
        if server.process.returncode is None:
            server.process.terminate()
            assert server.process.wait(120) == 0, server.log.read_text()
        log = server.log.read_text()
        assert "Sanitizer" not in log and "runtime error" not in log, log

    def load(self, address, flags):
        command = [BIN / "blockscale-load", "--server", address, "--json", *flags.split()]
        process = self.stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.stack.callback(process.kill)
        return process


def report(load):
    result = json.loads(load.communicate(timeout=3600)[0])
    assert result["requests"] > 0 and result["mismatches"] == 0, result
    return result


def clean(load, interrupt=False):
    """The report of a run in which nothing may fail."""
    if interrupt:
        load.send_signal(signal.SIGINT)
    result = report(load)
    assert result["errors"] == 0, result["first_errors"]
    return result


def await_calls(server, count=20):
    before = server.metric("requests_total", code="OK")
    eventually(lambda: server.metric("requests_total", code="OK") >= before + count)


def await_idle(server):
    """Until nothing that clients made is left."""
    gauges = ["in_flight_requests", "queued_requests", "handles", "regions"]
    eventually(lambda: not any(map(server.metric, gauges)))
    for pool in ["calls", "resident", "regions", "device"]:
        eventually(lambda pool=pool: server.metric("memory_bytes", pool=pool) == 0)
