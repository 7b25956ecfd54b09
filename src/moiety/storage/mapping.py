"""A safetensors file as tensors over a read-only mapping.

safetensors' own mapping is writable, so the system counts all of it as memory and refuses a file larger than that.
"""

import json
import mmap
import os
import warnings
from math import prod

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip
LENGTH_BYTES = 8  # a file starts with the length of its header


class MappedFile:
    """Writing to one of `tensors` kills the process, so hand out only copies or wrappers that forbid it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        with open(path, "rb") as file:
            try:
                with safe_open(path, "numpy") as checked:  # it checks the header against the file's size
                    self.metadata: dict[str, str] = checked.metadata() or {}
            except SafetensorError as error:
                raise OSError(f"{path} is truncated or damaged: {error}") from error
            header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
            self._start, self._map = file.tell(), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header.pop("__metadata__", None)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.tensors = {name: self._tensor(name, entry) for name, entry in header.items()}

    def _tensor(self, name: str, entry: dict) -> Tensor:
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{self.path} holds {name} as {entry['dtype']}, which Moiety cannot read")
        dtype, shape = DTYPES[entry["dtype"]], entry["shape"]
        start, stop = (self._start + offset for offset in entry["data_offsets"])
        if start == stop:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if start % dtype.itemsize:  # the format allows it, but torch does not
            return torch.frombuffer(bytearray(self._map[start:stop]), dtype=dtype).view(shape)
        return torch.frombuffer(self._map, dtype=dtype, count=prod(shape), offset=start).view(shape)

    def release(self) -> None:
        """Give back the pages that have been read. The tensors stay valid."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
