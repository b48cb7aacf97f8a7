"""The `kvplug` command."""

import io
import sys
import warnings
from functools import cache
from typing import Annotated

import typer

import kvplug
from kvplug_cli.commands.bench import bench
from kvplug_cli.commands.build import build
from kvplug_cli.commands.chat import chat
from kvplug_cli.commands.compare import compare
from kvplug_cli.commands.doctor import doctor
from kvplug_cli.commands.export import export
from kvplug_cli.commands.generate import generate
from kvplug_cli.commands.lower import lower
from kvplug_cli.commands.precompile import precompile
from kvplug_cli.commands.quantise import quantise
from kvplug_cli.commands.rewrite import rewrite
from kvplug_cli.commands.selftest import selftest
from kvplug_cli.commands.serve import serve
from kvplug_cli.output import reporting_errors
from kvplug_cli.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    *(export, rewrite, quantise, build, compare, generate, chat, serve),
    *(lower, doctor, selftest, bench, precompile),
):
    app.command()(reporting_errors(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvplug {kvplug.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Serving-grade attention for ONNX models."""


@cache
def _warn_once(message: str) -> None:
    print(printable(f"kvplug: {message}"), file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the terminal's encoding lacks must not cost the rest of an answer.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: _warn_once(str(message))
    app(prog_name="kvplug")
