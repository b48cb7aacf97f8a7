"""`python -m kvplug_cli.model_bench`"""

import os

import typer

from kvplug_cli.model_bench.command import model_bench
from kvplug_cli.output import reporting_errors

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(reporting_errors(model_bench))

if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    app()
