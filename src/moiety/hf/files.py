"""Finding a checkpoint's files, in a folder or on the hub."""

import codecs
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import cached_files

# What goes with the weights. Never code.
_COMPANIONS = (
    "generation_config.json", "tokenizer*.json", "*.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja",
    "*processor_config.json", "LICENSE*",
)  # fmt: skip


def weight_files(name: str, config: PreTrainedConfig, own_file: str | None = None) -> list[str]:
    """Their paths, downloaded if need be. transformers would unpickle a file that the config or the index names."""
    named = own_file or getattr(config, "transformers_weights", None)
    for entry in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]:
        if not entry.endswith((".safetensors", ".safetensors.index.json")):
            break
        path = cached_file(name, _inside(name, entry), _raise_exceptions_for_missing_entries=False)
        if path is None:
            if named:
                raise FileNotFoundError(f"{name} is incomplete: {entry} is missing")
            continue
        if entry.endswith(".safetensors"):
            return [path]
        try:
            index = json.loads(Path(path).read_bytes())
            shards = sorted({_inside(name, shard) for shard in index["weight_map"].values()})
        except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError) as error:
            raise OSError(f"{path} is truncated or damaged: {error}") from error
        if shards and all(shard.endswith(".safetensors") for shard in shards):
            return _shards(name, shards, (index.get("metadata") or {}).get("total_size", 0))
        break
    raise OSError(f"{name} has no weights in safetensors files, and Moiety loads no pickles")


def _inside(name: str, entry: str) -> str:
    if os.path.isabs(entry) or ".." in Path(entry).parts:
        raise ValueError(f"{name} names the file {entry}, which lies outside it")
    return entry


def _shards(name: str, shards: list[str], size: int) -> list[str]:
    if os.path.isdir(name):
        for shard in shards:
            if not os.path.isfile(os.path.join(name, shard)):
                raise FileNotFoundError(f"{name} is incomplete: {shard} is missing")
        return [os.path.join(name, shard) for shard in shards]
    # A model can be larger than memory, so the disk is all that stops a hopeless download.
    cached = [path for shard in shards if isinstance(path := try_to_load_from_cache(name, shard), str)]
    needed, free = size - sum(map(os.path.getsize, cached)), shutil.disk_usage(constants.HF_HUB_CACHE).free
    if len(cached) < len(shards) and needed > free:
        reason = f"{name} needs {needed / 1e9:.1f} GB more of disk, but {free / 1e9:.1f} GB is free"
        raise OSError(errno.ENOSPC, reason, constants.HF_HUB_CACHE)
    return cached_files(name, shards)


def companion_files(name: str) -> dict[str, Path]:
    """The generation config, tokenizer, chat template and licence, by their places in the checkpoint."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=list(_COMPANIONS)))
        except LocalEntryNotFoundError:  # offline, and some were never needed
            folder = Path(cached_file(name, CONFIG_NAME)).parent
    paths = (path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def has_byte_order_marks(name: str) -> bool:
    """Some editors add one. transformers then fails, ignores the file, or puts the mark in every prompt."""
    return any(map(_is_marked, _text_files(name).values()))


@contextmanager
def readable_settings(name: str) -> Iterator[str]:
    """Where transformers is to read everything but the weights: `name`, or a copy without byte-order marks."""
    if not has_byte_order_marks(name):
        yield name
        return
    with tempfile.TemporaryDirectory() as folder:
        for place, path in _text_files(name).items():
            (copy := Path(folder, place)).parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield folder


def _text_files(name: str) -> dict[str, Path]:
    if not os.path.isfile(os.path.join(name, CONFIG_NAME)):
        return {}
    paths = (Path(name, file) for file in (CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME))
    return companion_files(name) | {path.name: path for path in paths if path.is_file()}


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
