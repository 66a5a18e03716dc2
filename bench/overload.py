"""Goodput at five times capacity, as a share of the peak: overload.py [SERVER FLAG ...]"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

BIN = Path(__file__).resolve().parents[1] / "build/bin"
GEMM = "--op gemm --shape 128x4096x4096 --duration 6s"
# Enough requests in flight that the server, and not the generator, turns them away.
OVERLOAD = "--concurrency 1024 --no-retry-when-busy --max-error-rate 1 --timeout 1s"
TARGET = 0.9


def load(address: str, flags: str) -> dict[str, Any]:
    command = [str(BIN / "blockscale-load"), "--server", address, "--json", *flags.split()]
    report: dict[str, Any] = json.loads(subprocess.check_output(command))
    return report


def share_of_peak(address: str) -> float:
    peak = max(stage["goodput"] for stage in load(address, f"{GEMM} --concurrency 2,8")["stages"])
    report = load(address, f"{GEMM} {OVERLOAD} --rate {5 * peak}")
    stage = report["stages"][0]
    print(
        f"peak {peak:.0f}/s; {report['requests']} sent and {stage['unsent']} unsent;",
        f"goodput {stage['goodput']:.0f}/s; errors {report['errors_by_code']}",
    )
    return float(stage["goodput"] / peak)


def main() -> None:
    command = [str(BIN / "blockscale-server"), "--listen=127.0.0.1:0", "--metrics-listen=off"]
    with subprocess.Popen(
        [*command, *sys.argv[1:]], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        assert server.stdout is not None
        try:
            address = server.stdout.readline().split()[2]
            load(address, f"{GEMM} --verify --requests 4")
            share = statistics.median(share_of_peak(address) for _ in range(3))
        finally:
            server.terminate()
    print(f"{share:.2f} of the peak (target {TARGET}): {'met' if share >= TARGET else 'missed'}")


if __name__ == "__main__":
    main()
