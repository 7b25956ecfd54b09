"""All that Moiety knows of transformers' internals."""

from moiety.hf.acceleration import accelerate, layer_paths
from moiety.hf.loading import load

__all__ = ["accelerate", "layer_paths", "load"]
