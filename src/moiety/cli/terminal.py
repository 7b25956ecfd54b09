"""Reading and printing text that came from a model, a file or a user."""

import codecs
import sys

# Control characters other than tab and newline, by which text could drive a terminal.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A})


def decode(data: bytes, source: str) -> str:
    """UTF-16 is what PowerShell writes."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def write(text: str) -> None:
    """A result, at once, to standard output. A pipe or a file gets it unchanged."""
    encoding = sys.stdout.encoding
    text = text.translate(_CONTROLS) if sys.stdout.isatty() else text
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def note(text: str) -> None:
    """One line to standard error."""
    print(" ".join(text.split()).translate(_CONTROLS), file=sys.stderr, flush=True)
