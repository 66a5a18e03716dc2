"""Runs clang-tidy on each of the project's source files once: tidy.py CLANG_TIDY [PATH ...]

BUILD_FOLDER names another folder than build/ to take the commands from.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(os.environ.get("BUILD_FOLDER", "build")).resolve()


def sources(file: str) -> list[str]:
    """The file itself, or those that CMake has joined into it."""
    joined = Path(file).parent.name == "Unity"
    return re.findall(r'#include "(.*)"', Path(file).read_text()) if joined else [file]


def commands() -> dict[str, dict[str, str]]:
    """By file. GPU sources are checked as the emulator compiles them, which is as plain C++."""
    entries: list[dict[str, str]] = json.loads((BUILD / "compile_commands.json").read_text())
    return {
        entry["file"]: entry
        for entry in entries
        if BUILD not in Path(sources(entry["file"])[0]).parents
        and not re.search(r"blockscale_cuda\.dir| -x hip |stress-server-.san", entry["command"])
    }


def main() -> int:
    clang_tidy, *paths = sys.argv[1:]
    by_file = commands()
    database = BUILD / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(list(by_file.values())))

    def is_clean(file: str) -> bool:
        command = [clang_tidy, "--quiet", "-p", str(database), file]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, end="", flush=True)
        return result.returncode == 0

    prefixes = tuple(str(Path(path).resolve()) for path in paths or ["."])
    files = [file for file in by_file if any(s.startswith(prefixes) for s in sources(file))]
    files.sort(key=lambda file: -len(sources(file)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, files))
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
