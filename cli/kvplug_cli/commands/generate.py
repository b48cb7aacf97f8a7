import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import kvplug
from kvplug.errors import KvplugError
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS
from kvplug_cli import answering
from kvplug_cli.options import BackendName, CacheTokens, Draft, DraftTokens, JsonFlag
from kvplug_cli.prompt_files import read_prompts
from kvplug_cli.text import print_answer, print_json

if TYPE_CHECKING:
    from kvplug.runtime.prompts import Options


def generate(
    model: answering.Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="One or more prompts, which run as a batch.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="Prompts: lines of text, JSON Lines or a JSON array. - is stdin."),
    ] = None,
    max_new_tokens: answering.MaxNewTokens = 256,
    temperature: answering.Temperature = 0.0,
    top_k: answering.TopK = 0,
    top_p: answering.TopP = 1.0,
    seed: answering.Seed = None,
    samples: Annotated[int, typer.Option(min=1, help="How many answers each prompt gets.")] = 1,
    stop: answering.Stop = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="A token id that ends an answer, in place of the model's. Repeatable.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Apply the chat template. Default: if the model has one.")
    ] = None,
    backend: answering.Backend = BackendName.cpu,
    threads: answering.Threads = None,
    cache_tokens: CacheTokens = None,
    draft: Draft = None,
    draft_tokens: DraftTokens = DEFAULT_DRAFTS,
    as_json: JsonFlag = False,
) -> None:
    """Answer prompts."""
    if bool(prompts) == bool(file):
        raise typer.BadParameter("Give either prompts or --file.")
    by_place = read_prompts(file) if file else {}
    asked: list[Any] = prompts or list(by_place.values())
    options: Options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop or (),
        "stop_tokens": stop_token or None,
        "chat": chat,
        "samples": samples,
    }
    llm = answering.open_llm(model, backend, threads, cache_tokens, draft, draft_tokens)
    with _naming_places(file, list(by_place)):
        if as_json:
            answers = enumerate(llm.generate(asked, **options))
            print_json([{"prompt": asked[at // samples], **asdict(answer)} for at, answer in answers])
        else:
            answering.print_report(_print_in_order(asked, samples, llm.stream(asked, **options)))


@contextmanager
def _naming_places(file: Path | None, places: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except KvplugError as error:
        if not file:
            raise
        message = re.sub(r"\bprompt (\d+)", lambda at: f"{places[int(at[1])]} of {file}", str(error), count=1)
        raise KvplugError(message) from error


def _print_in_order(prompts: Sequence[Any], samples: int, chunks: Iterable["kvplug.Chunk"]) -> list["kvplug.Stats"]:
    """The first unfinished answer streams, and the later ones wait their turn."""
    titles = [prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False) for prompt in prompts]
    count = len(prompts) * samples
    unprinted = [("\n" * (at > 0) + f"> {titles[at // samples]}\n") * (count > 1) for at in range(count)]
    finished: dict[int, kvplug.Stats] = {}
    turn = 0
    for chunk in chunks:
        at = chunk.index * samples + chunk.sample
        unprinted[at] += chunk.text
        if chunk.stats:
            unprinted[at] += "\n"
            finished[at] = chunk.stats
        while turn < count:
            print_answer(unprinted[turn])
            unprinted[turn] = ""
            if turn not in finished:
                break
            turn += 1
    return list(finished.values())
