"""Configures and runs the project in consumer/."""

import re
from pathlib import Path

from processes import eventually, output_of, running

SOURCE = Path(__file__).with_name("consumer")
# E4M3's 1, -2, 3 and 448, and E8M0's 1.
CODES_AND_SCALE = "38C0447E7F"


def configure(folder, *options):
    return ("cmake", "-S", SOURCE, "-B", folder, "-G", "Ninja", *options)


def check_both_programs(folder, server):
    assert output_of(folder / "local") == CODES_AND_SCALE
    log = folder / "server.log"
    with running(log, server, "--listen=127.0.0.1:0", "--metrics-listen=off"):
        ready = eventually(
            lambda: re.search(r"listening on (\S+) ", log.read_text()), log.read_text
        )
        assert output_of(folder / "remote", ready[1]) == CODES_AND_SCALE
