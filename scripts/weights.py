"""The demo's weights: downloading, generating and reading them with the standard library alone."""

import http.client
import json
import os
import random
import shutil
import struct
import urllib.request
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(path: Path) -> None:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    partial = path.with_suffix(".partial")
    url = f"{hub}/{MODEL}/resolve/main/model.safetensors"
    with urllib.request.urlopen(url, timeout=60) as reply, partial.open("wb") as file:
        shutil.copyfileobj(reply, file)
        if reply.length:
            raise OSError(f"the connection closed {reply.length} bytes early")
    partial.rename(path)


def generate(path: Path, name: str, rows: int, columns: int) -> None:
    """Writes one bf16 matrix of normal values."""
    draw = random.Random(name).gauss
    data = b"".join(struct.pack("<f", draw(0, 1))[2:] for _ in range(rows * columns))
    entry = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [0, len(data)]}
    header = json.dumps({name: entry}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def model_or_generated(cache: Path, scratch: Path) -> Path:
    path = cache / "SmolLM2-135M-Instruct.safetensors"
    if path.exists():
        return path
    print(f"Downloading {MODEL} (269 MB)", flush=True)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        download(path)
    except (OSError, http.client.HTTPException) as error:
        print(f"The download failed ({error}), so the demo uses generated weights.")
        path = scratch / "generated.safetensors"
        generate(path, "weight", 2048, 576)
    return path


class Matrices:
    """The non-empty 2-D float tensors of a safetensors file that blockscale has accepted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        self._start = 8 + length
        self._entries = header
        self.shapes: dict[str, list[int]] = {
            name: entry["shape"]
            for name, entry in header.items()
            if entry["dtype"] in ("BF16", "F16", "F32")
            and len(entry["shape"]) == 2
            and all(entry["shape"])
        }

    def row(self, name: str, index: int) -> list[float]:
        entry = self._entries[name]
        count = entry["shape"][1]
        size = count * (4 if entry["dtype"] == "F32" else 2)
        with self._path.open("rb") as file:
            file.seek(self._start + entry["data_offsets"][0] + index * size)
            data = file.read(size)
        if entry["dtype"] == "BF16":
            data = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, size, 2))
        return list(struct.unpack(f"<{count}{'e' if entry['dtype'] == 'F16' else 'f'}", data))
