"""Reading and printing text that came from a model, a file or a user."""

import codecs
import io
import os
import sys
from collections.abc import Iterator
from typing import BinaryIO

# Control characters other than tab and newline, by which text could drive a terminal.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A})
_BLOCK_BYTES = 8192


def standard_input() -> BinaryIO:
    return io.BytesIO() if sys.stdin is None else sys.stdin.buffer


def read_text(stream: BinaryIO, source: str) -> Iterator[str]:
    """In pieces, without a final newline. UTF-16 is what PowerShell writes."""
    data, held = stream.read(_BLOCK_BYTES), ""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while True:
        try:
            text = held + decoder.decode(data, final=not data)
        except UnicodeDecodeError:
            raise ValueError(f"{source} is not UTF-8 text") from None
        if "\0" in text:  # UTF-16 without its mark decodes too
            raise ValueError(f"{source} is not UTF-8 text: it has zero bytes")
        held = "\n" if text.endswith("\n") else ""
        yield text.removesuffix("\n")
        if not data:
            return
        data = stream.read(_BLOCK_BYTES)


def write(text: str) -> None:
    """A result, at once, to standard output. A pipe or a file gets it unchanged."""
    encoding = sys.stdout.encoding
    text = text.translate(_CONTROLS) if sys.stdout.isatty() else text
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def write_aside(text: str) -> None:
    """At once, to standard error, and dim on a terminal."""
    if sys.stderr.isatty():
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
        text = text.translate(_CONTROLS) if is_plain else f"\x1b[2m{text.translate(_CONTROLS)}\x1b[22m"
    print(text, end="", file=sys.stderr, flush=True)


def note(text: str) -> None:
    """One line to standard error."""
    print(" ".join(text.split()).translate(_CONTROLS), file=sys.stderr, flush=True)
