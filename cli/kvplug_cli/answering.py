"""What `generate` and `chat` share: their options, opening the model, and printing."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from statistics import median
from typing import Annotated, Any

import typer

import kvplug
from kvplug.runtime.speculative.drafts import LOOKUP
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_answer

Model = Annotated[str, typer.Argument(help="A model folder, or a transformers model to export on first use.")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", min=0, help="For each answer.")]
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
    folder = model_folder(model)
    draft = draft_source(draft)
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


def json_fields(answer: "kvplug.Completion") -> dict[str, Any]:
    """Return an answer as JSON has it. Logprobs are there only if they were asked for."""
    fields: dict[str, Any] = {
        "text": answer.text,
        "tokens": answer.tokens,
        "finish_reason": answer.finish_reason,
        "stats": answer.stats and asdict(answer.stats),
    }
    for name, logprobs in (("logprobs", answer.logprobs), ("prompt_logprobs", answer.prompt_logprobs)):
        if logprobs:
            fields[name] = [entry and _logprob_fields(entry) for entry in logprobs]
    return fields


def _logprob_fields(entry: "kvplug.Logprob") -> dict[str, Any]:
    logprob = entry.logprob if math.isfinite(entry.logprob) else None
    fields = {"token": entry.token, "logprob": logprob, "text": entry.text, "bytes": list(entry.bytes)}
    return {**fields, "top": [*map(_logprob_fields, entry.top)]} if entry.top else fields


def print_in_order(prompts: Sequence[Any], samples: int, chunks: Iterable["kvplug.Chunk"]) -> list["kvplug.Stats"]:
    """Stream the first unfinished answer while the later ones are buffered, and return the stats of all."""
    titles = [prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False) for prompt in prompts]
    count = len(prompts) * samples
    buffers = [f"\n> {title}\n" if count > 1 else "" for title in titles for _ in range(samples)]
    buffers[0] = buffers[0].removeprefix("\n")
    finished: dict[int, kvplug.Stats] = {}
    current = 0
    for chunk in chunks:
        number = chunk.index * samples + chunk.sample
        buffers[number] += chunk.text
        if chunk.stats:
            buffers[number] += "\n"
            finished[number] = chunk.stats
        while current < count:
            print_answer(buffers[current])
            buffers[current] = ""
            if current not in finished:
                break
            current += 1
    return list(finished.values())


def print_stats(answers: Sequence["kvplug.Stats"]) -> None:
    """Print the speed, cache hits and accepted drafts of answers that ran together."""
    total = {name: sum(getattr(stats, name) for stats in answers) for name in vars(answers[0])}
    report = f"first token in {1000 * median(stats.first_token_seconds for stats in answers):,.0f} ms"
    if len(answers) > 1:
        report += f" (median); {total['new_tokens'] / max(stats.seconds for stats in answers):,.1f} tokens/s in all"
    elif total["new_tokens"] > 1:
        report += f"; {answers[0].tokens_per_second:,.1f} tokens/s"
    report += f"; {total['cached_tokens']:,} of {total['prompt_tokens']:,} prompt tokens cached"
    if total["drafted"]:
        report += f"; {total['accepted']:,} of {total['drafted']:,} drafts accepted"
    print(f"[{report}]", file=sys.stderr)
