"""Writing a safetensors file that is never in memory as a whole."""

import errno
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from moiety.storage.mapping import DTYPES, LENGTH_BYTES

ALIGNMENT = 64
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def stream_tensors(
    path: Path, layout: Mapping[str, Tensor], chunks: Iterable[tuple[str, Tensor]], metadata: dict[str, str]
) -> None:
    """Write tensors with the shapes and dtypes in `layout`. Each chunk continues the tensor that it names.

    A tensor whose size is a multiple of `ALIGNMENT` starts at one. The file is not valid until it is complete.
    """
    # The format allows no gaps, so the order has to do the aligning.
    order = sorted(layout, key=lambda name: (layout[name].nbytes % ALIGNMENT > 0, -layout[name].itemsize))
    spans, size = {}, 0
    for name in order:
        spans[name] = [size, size := size + layout[name].nbytes]
    entries = {
        name: {"dtype": _CODES[layout[name].dtype], "shape": list(layout[name].shape), "data_offsets": span}
        for name, span in spans.items()
    }
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-(LENGTH_BYTES + len(header)) % ALIGNMENT)
    start = LENGTH_BYTES + len(header)
    if start + size > (free := shutil.disk_usage(path.parent).free):
        raise OSError(errno.ENOSPC, f"the weights need {size / 1e9:.2f} GB, and the disk has {free / 1e9:.2f} GB free")
    with path.open("xb") as file:
        for name, chunk in chunks:
            file.seek(start + spans[name][0])
            spans[name][0] += file.write(chunk.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for name, (reached, end) in spans.items():
            if reached != end:
                raise ValueError(f"the data for {name} does not fill its shape {list(layout[name].shape)} exactly")
        file.seek(0)
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
