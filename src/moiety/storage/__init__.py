"""Atomic, versioned files."""

from moiety.storage.tensors import load_tensors, save_tensors

__all__ = ["load_tensors", "save_tensors"]
