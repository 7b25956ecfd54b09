"""Folders, and sets of files, that appear whole or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_unused(path: str | os.PathLike[str]) -> Path:
    """Raise unless `new_folder` can take this path, which it can if nothing or an empty folder is there."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.lexists(target):
        if not target.is_dir() or any(target.iterdir()):
            raise FileExistsError(f"{path} already exists, and is never overwritten; choose a new folder")
        if target == Path.cwd() or os.path.ismount(target):
            raise FileExistsError(f"{path} is in use and cannot be replaced; choose a new folder inside it")
    return target


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` if the block ends well and is removed if not."""
    target = check_unused(path)
    partial = target.with_name(f"{target.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        partial.mkdir(parents=True)
        yield partial
        _sync(partial)
        if check_unused(path).exists():
            target.rmdir()
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def new_files(target: Path, last: str) -> Iterator[Path]:
    """A folder to fill, whose files move into `target` if the block ends well. `last` tells that all are there."""
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=target) as name:
        yield (partial := Path(name))
        _sync(partial)
        for path in sorted(partial.iterdir(), key=lambda path: path.name == last):
            path.replace(target / path.name)


def _sync(folder: Path) -> None:
    for each in filter(Path.is_file, folder.rglob("*")):
        with each.open("r+b") as file:
            os.fsync(file.fileno())
