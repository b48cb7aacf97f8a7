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
CacheTokens = Annotated[int | None, typer.Option(min=1, help="The cache's size. Default: it grows with the requests.")]
Draft = Annotated[
    str | None,
    typer.Option(metavar="lookup|MODEL", help="Speculate, with drafts from the prompt or from a smaller model."),
]
DraftTokens = Annotated[int, typer.Option(help="The most drafts for one sequence in one step.")]
Speculative = Annotated[
    bool, typer.Option("--speculative", help="Add the input tree_mask, so that a step can verify a tree of drafts.")
]
KvCache = Annotated[
    str | None,
    typer.Option(metavar="float16|bfloat16|int8|fp8", help="Store the caches in this type, with calibrated scales."),
]
Weights = Annotated[str | None, typer.Option(metavar="int8|int4|fp8", help="Quantise the weights.")]
Bits = Annotated[
    float | None,
    typer.Option(help="With int4: the layers' mean bits per weight, from 4.5 to 8.5. Default: 5.25."),
]
Text = Annotated[
    Path | None, typer.Option(help="A text file to calibrate and judge quantisation on. Default: kvplug's own.")
]
