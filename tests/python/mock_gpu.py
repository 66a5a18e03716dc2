"""A stand-in for a GPU, its driver and a server's import of its memory.

The GPU's memory is a host region, so the server does read and write where the handles point. The
mock follows our reading of CUDA's and PyTorch's manuals, and cannot catch a misreading.
"""

import contextlib
import ctypes
import types

import torch
from blockscale import _cuda, _transfer, _wire

DEVICE = torch.device("cuda", 0)
SEGMENT = 4 << 20
EVENT = bytes(range(64))


class MockGpu(torch.overrides.TorchFunctionMode):
    def __init__(self, client):
        super().__init__()
        self.memory = client._connect().regions.allocate(4 * SEGMENT)
        self.region = client._connect().regions.holding(self.memory, "").attachment
        self.base = self.memory.ctypes.data
        self.used = 512
        self.attached = []
        self.exportable = True
        self.copies_to_host = 0
        self.unordered_work = False

    def holds(self, tensor):
        return 0 <= tensor.data_ptr() - self.base < len(self.memory)

    def allocate(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        if self.used % SEGMENT + size > SEGMENT:
            self.used += -self.used % SEGMENT
        start, self.used = self.used, self.used + size + -size % 512
        self.unordered_work = True
        return torch.from_numpy(self.memory[start : start + size]).view(dtype).view(shape)

    def put(self, tensor):
        return self.allocate(tensor.shape, tensor.dtype).copy_(tensor)

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.empty and str(kwargs.get("device")) == str(DEVICE):
            return self.allocate(args[0], kwargs["dtype"])
        if not (args and isinstance(args[0], torch.Tensor) and self.holds(args[0])):
            return function(*args, **kwargs)
        if function == torch.Tensor.device.__get__:
            return DEVICE
        if function == torch.Tensor.is_cuda.__get__:
            return True
        if function is torch.Tensor.new_empty:
            return self.allocate(args[1], args[0].dtype)
        if function is torch.Tensor.cpu:
            self.copies_to_host += 1
            return args[0].clone()
        assert function is not torch.Tensor.numpy, "the host cannot read GPU memory"
        self.unordered_work |= function is torch.Tensor.copy_
        return function(*args, **kwargs)

    def driver(self):
        """With the prototypes of cuda.h. A handle holds the number of its allocation."""
        pointer = ctypes.POINTER(ctypes.c_uint64)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64)
        def address_range(base, size, address):
            ctypes.cast(base, pointer)[0] = address - (address - self.base) % SEGMENT
            ctypes.cast(size, pointer)[0] = SEGMENT
            return 0

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64)
        def get_handle(handle, base):
            number, within = divmod(base - self.base, SEGMENT)
            ctypes.memset(handle, number, 64)
            return int(within != 0 or not self.exportable)

        return types.SimpleNamespace(
            cuMemGetAddressRange_v2=address_range, cuIpcGetMemHandle=get_handle
        )

    def event(self, *, interprocess):
        assert interprocess

        def record(stream):
            assert stream == "the current stream"
            self.unordered_work = False

        return types.SimpleNamespace(record=record, ipc_handle=lambda: EVENT)

    def attach(self, session, memfd, gpu_memory):
        message = _wire.message_class("AttachRequest")(gpu_memory=gpu_memory).gpu_memory
        handle = bytes.fromhex(message.handle)
        assert memfd is None and len(handle) == 64 and bytes.fromhex(message.event) == EVENT
        assert message.length > 0 and 0 <= message.offset <= SEGMENT - message.length
        attachment = types.SimpleNamespace(name=self.region.name, instance=self.region.instance)
        attachment.start = handle[0] * SEGMENT + message.offset
        attachment.end = lambda: self.attached.remove(attachment)
        self.attached.append(attachment)
        return attachment

    def install(self, monkeypatch, *, server_imports=True):
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: "the current stream")
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(_cuda, "_driver", self.driver)
        if not server_imports:
            return self
        make_slice = _transfer.Transfer._slice

        def shifted(transfer, attachment, offset, length):
            if hasattr(attachment, "start"):
                assert attachment in self.attached and not self.unordered_work
                offset += attachment.start
            return make_slice(transfer, attachment, offset, length)

        monkeypatch.setattr(_cuda, "Attachment", self.attach)
        monkeypatch.setattr(_transfer.Transfer, "_slice", shifted)
        return self
