"""How much memory a model may take."""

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
    return min([free, *cgroup_headroom(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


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


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
