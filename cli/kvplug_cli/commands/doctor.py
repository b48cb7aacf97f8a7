from pathlib import Path
from typing import Annotated

import typer

from kvplug.testing.doctor import diagnose
from kvplug_cli.options import JsonFlag
from kvplug_cli.text import print_report


def doctor(
    model: Annotated[Path | None, typer.Argument(help="A model folder, to try loading on the CUDA provider.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Say what runs here, and why the rest does not. Fails if models cannot run."""
    print_report(diagnose(model), as_json)
