"""The `moiety` command. Commands import the library inside their bodies, so that `--help` does not wait for torch."""

from importlib.metadata import version
from typing import Annotated

import typer

from moiety.cli.bench import bench
from moiety.cli.errors import reports_errors
from moiety.cli.evaluate import evaluate
from moiety.cli.generate import generate
from moiety.cli.quantize import quantize

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, bench):
    app.command(no_args_is_help=command is generate)(reports_errors(command))
app.command("eval", no_args_is_help=True)(reports_errors(evaluate))
app.command(no_args_is_help=True)(reports_errors(quantize))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"moiety {version('moiety')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fast Mixture-of-Experts for PyTorch.

    Example: moiety generate ibm-granite/granite-3.1-1b-a400m-instruct "Why is the sky blue?"
    """


def main() -> None:
    app(prog_name="moiety")
