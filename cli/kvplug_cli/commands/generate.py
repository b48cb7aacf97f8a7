from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import kvplug
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, JsonFlag
from kvplug_cli.output import showing_progress
from kvplug_cli.text import print_json, printable

if TYPE_CHECKING:
    from kvplug.runtime.prompts import Options


def generate(
    model: Annotated[str, typer.Argument(help="A model folder, or a transformers model to export on first use.")],
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts, which run as a batch.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="For each answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 picks the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among this many tokens. 0: all.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample among tokens of this total probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A string that ends an answer. Repeatable.")] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="A token id that ends an answer, in place of the model's. Repeatable.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--no-chat", help="Apply the chat template. Default: if the model has one.")
    ] = None,
    backend: Annotated[BackendName, typer.Option(help="trt runs the engine that `build` made.")] = BackendName.cpu,
    threads: Annotated[int | None, typer.Option(help="For cpu. Default: one for each core.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer prompts."""
    options: Options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop or (),
        "stop_tokens": stop_token or None,
        "chat": chat,
    }
    folder = model_folder(model)
    with showing_progress() as progress:
        progress("Loading the model")
        llm = kvplug.LLM(folder, threads=threads, backend=backend.value)
    if as_json:
        completions = llm.generate(prompts, **options)
        print_json([{"prompt": prompt, **asdict(done)} for prompt, done in zip(prompts, completions, strict=True)])
    else:
        _print_in_order(prompts, llm.stream(prompts, **options))


def _print_in_order(prompts: Sequence[str], chunks: Iterable["kvplug.Chunk"]) -> None:
    """The first unfinished answer streams, and the later ones wait their turn."""
    many = len(prompts) > 1
    unprinted = [("\n" * (index > 0) + f"> {prompt}\n") * many for index, prompt in enumerate(prompts)]
    finished: set[int] = set()
    turn = 0
    for chunk in chunks:
        unprinted[chunk.index] += chunk.text
        if chunk.finish_reason:
            unprinted[chunk.index] += "\n"
            finished.add(chunk.index)
        while turn < len(prompts):
            print(printable(unprinted[turn]), end="", flush=True)
            unprinted[turn] = ""
            if turn not in finished:
                break
            turn += 1
