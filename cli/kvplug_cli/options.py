"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class BackendName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    trt = "trt"


JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ReportPath = Annotated[Path | None, typer.Option("--output", "-o", help="Also write the report here, as JSON.")]
