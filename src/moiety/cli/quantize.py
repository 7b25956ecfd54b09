"""`moiety quantize`"""

import json
import signal
import time
from typing import Annotated

from typer import Option

from moiety.cli.models import Model
from moiety.cli.terminal import note, write


def quantize(
    model: Model,
    out: Annotated[str, Option(help="The folder to write. It must be new or empty.")],
    weights: Annotated[str, Option(help="int8 or int4.")] = "int8",
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Write a model with 8-bit or 4-bit weights, which loads at once. The model need not fit in memory.

    Example: moiety quantize ibm-granite/granite-3.1-1b-a400m-instruct --weights int4 --out granite-int4
    """
    from transformers.utils import logging

    from moiety import hf

    logging.set_verbosity_error()
    start = time.perf_counter()
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the partial folder is removed
    try:
        result = hf.quantize(model, weights, out)
    finally:
        signal.signal(signal.SIGTERM, handler)
    seconds, bits = time.perf_counter() - start, 8 * result.bytes / result.parameters
    if as_json:
        write(json.dumps(result._asdict() | {"bits_per_weight": bits, "seconds": seconds}) + "\n")
    else:
        sizes = f"{result.bytes / 1e6:,.1f} MB from {result.source_bytes / 1e6:,.1f} MB"
        write(f"{result.folder}: {weights}, {sizes}, {bits:.2f} bits a weight, in {seconds:.1f} s\n")
    if not any(name.startswith("tokenizer") for name in result.files):
        note(f"{model} has no tokenizer files, so the folder has none either.")
