"""All that Moiety knows of transformers' internals."""

from moiety.hf.acceleration import accelerate, layer_paths
from moiety.hf.decoding import decoding_paths
from moiety.hf.loading import load, quantize

__all__ = ["accelerate", "decoding_paths", "layer_paths", "load", "quantize"]
