"""How much memory a model may take."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch


def free_memory(device: torch.device) -> int | None:
    """Bytes that new tensors can take on the device, or None if it cannot tell."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return None
    memory = psutil.virtual_memory()
    # macOS keeps little available, and compresses other programs to make room.
    free = memory.total if sys.platform == "darwin" else memory.available
    return min([free, *_data_headroom(), *cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def _data_headroom() -> Iterator[int]:
    """What `ulimit -d` leaves. It counts writable memory, and so not the files that Moiety maps."""
    if sys.platform == "linux":
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_DATA)[0]) != psutil.RLIM_INFINITY:
            yield max(limit - process.memory_info().data, 0)


def cgroup_headroom(membership: Path, mount: Path) -> Iterator[int]:
    """What each limit on this process leaves. A container's limit is not in the figures that the system reports."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_file, used_key = mount, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, used_key = mount / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = PurePosixPath(group.lstrip("/"))
        for folder in (root / level for level in (own, *own.parents)):
            limit = _read(folder / limit_file).strip()
            if limit.isdigit():
                # Cached files are not counted as used, since they give way.
                figures = dict(entry.split() for entry in _read(folder / "memory.stat").splitlines())
                yield max(int(limit) - int(figures.get(used_key, 0)), 0)


def trim_heap() -> None:
    """glibc keeps what is freed, and often cannot use it again for torch's aligned blocks."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
