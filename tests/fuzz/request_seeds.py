"""Writes a valid request of each kind, as request_fuzz reads them: request_seeds.py FOLDER"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))
from stock import MESSAGES, encode, sample_requests

service = MESSAGES["QuantizeRequest"].DESCRIPTOR.file.services_by_name["Blockscale"]
for index, (method, fields) in enumerate(sample_requests()):
    prefix = bytes([service.methods_by_name[method].index, 40])
    Path(sys.argv[1], f"seed-{index}").write_bytes(prefix + encode(method, **fields))
