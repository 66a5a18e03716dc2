"""Compiles proto/ into the descriptors that the package reads, whenever it is built.

Descriptors load in every protobuf release, while generated code is tied to a few.
"""

from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).resolve().parent
PROTO = HERE.parents[1] / "proto"
DESCRIPTORS = HERE / "blockscale/api.binpb"


class CompileApi(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data["artifacts"].append(DESCRIPTORS.name)
        api = PROTO / "blockscale/v1/blockscale.proto"
        # A source distribution has the descriptors in place of proto/.
        if DESCRIPTORS.exists() and not api.exists():
            return
        output = f"--descriptor_set_out={DESCRIPTORS}"
        if protoc.main(["protoc", f"--proto_path={PROTO}", "--include_imports", output, str(api)]):
            raise RuntimeError(f"cannot compile {api}")
