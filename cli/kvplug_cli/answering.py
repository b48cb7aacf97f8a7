"""What `generate` and `chat` share: their options, opening the model, and the report."""

import sys
from collections.abc import Sequence
from statistics import median
from typing import Annotated

import typer

import kvplug
from kvplug.runtime.speculative.drafts import LOOKUP
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName
from kvplug_cli.output import showing_progress

Model = Annotated[str, typer.Argument(help="A model folder, or a transformers model to export on first use.")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="For each answer.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 picks the likeliest token.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample among this many tokens. 0: all.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Sample among tokens of this total probability.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(help="A string that ends an answer. Repeatable.")]
Backend = Annotated[BackendName, typer.Option(help="trt runs the engine that `build` made.")]
Threads = Annotated[int | None, typer.Option(help="For cpu. Default: one for each core.")]


def draft_source(draft: str | None) -> str | None:
    return draft if draft is None or draft == LOOKUP else str(model_folder(draft).absolute())


def open_llm(
    model: str,
    backend: BackendName,
    threads: int | None,
    cache_tokens: int | None,
    draft: str | None,
    draft_tokens: int,
) -> "kvplug.LLM":
    folder, draft = model_folder(model), draft_source(draft)
    with showing_progress(logged=False) as progress:
        progress("Loading the model")
        return kvplug.LLM(
            folder,
            threads=threads,
            backend=backend.value,
            cache_tokens=cache_tokens,
            draft=draft,
            draft_tokens=draft_tokens,
        )


def print_report(answers: Sequence["kvplug.Stats"]) -> None:
    """Of answers that were asked for together."""

    def total(name: str) -> int:
        return sum(getattr(stats, name) for stats in answers)

    first = f"first token in {1000 * median(stats.first_token_seconds for stats in answers):,.0f} ms"
    if len(answers) > 1:
        parts = [f"{first} (median)", f"{total('new_tokens') / max(s.seconds for s in answers):,.1f} tokens/s in all"]
    else:
        parts = [first, *[f"{answers[0].tokens_per_second:,.1f} tokens/s"] * (answers[0].new_tokens > 1)]
    parts.append(f"{total('cached_tokens'):,} of {total('prompt_tokens'):,} prompt tokens cached")
    if total("drafted"):
        parts.append(f"{total('accepted'):,} of {total('drafted'):,} drafts accepted")
    print(f"[{'; '.join(parts)}]", file=sys.stderr)
