"""One way for every command to fail: a line on standard error, and a status."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import typer

from moiety.cli.terminal import note

Arguments = ParamSpec("Arguments")

# What the library raises for a cause that the user can mend. Anything else is a fault, and keeps its traceback.
EXPECTED = (ValueError, OSError, MemoryError, ImportError)
# The statuses of a program that the signal had killed.
INTERRUPTED, PIPE_CLOSED = 130, 141


def report(error: BaseException) -> None:
    note(f"error: {str(error) or type(error).__name__}")


def reports_errors(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @wraps(command)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
            raise typer.Exit(PIPE_CLOSED) from None
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            if os.environ.get("MOIETY_TRACEBACK") == "1" or not (
                isinstance(error, EXPECTED) or _is_out_of_memory(error)
            ):
                raise
            report(error)
            raise typer.Exit(1) from None

    return guarded


def _is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError, which on the CPU has no class of its own."""
    return isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("out of memory", "can't allocate memory", "Cannot allocate memory")
    )
