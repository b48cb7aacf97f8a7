from pathlib import Path
from typing import Annotated, Any

import typer

from kvplug.errors import InputError
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS
from kvplug_cli import answering
from kvplug_cli.options import BackendName, CacheTokens, Draft, DraftTokens, JsonFlag
from kvplug_cli.prompt_files import read_prompts
from kvplug_cli.sampling_flags import with_sampling_flags
from kvplug_cli.text import print_json


@with_sampling_flags
def generate(
    options: Options,
    model: answering.Model,
    prompts: Annotated[list[str] | None, typer.Argument(help="One or more prompts, which run as a batch.")] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="Prompts: lines of text, JSON Lines or a JSON array. - is stdin."),
    ] = None,
    max_new_tokens: answering.MaxNewTokens = 256,
    samples: Annotated[int, typer.Option(min=1, help="How many answers each prompt gets.")] = 1,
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
    options |= {"max_new_tokens": max_new_tokens, "stop_tokens": stop_token or None, "chat": chat, "samples": samples}
    params = SamplingParams(**options)
    llm = answering.open_llm(model, backend, threads, cache_tokens, draft, draft_tokens)
    try:
        if as_json:
            answers = enumerate(map(answering.json_fields, llm.generate(asked, params)))
            print_json([{"prompt": asked[number // samples], **answer} for number, answer in answers])
        else:
            answering.print_stats(answering.print_in_order(asked, samples, llm.stream(asked, params)))
    except InputError as error:
        if file and error.index is not None:
            raise InputError(f"{list(by_place)[error.index]} of {file}", error.problem, error.remedy) from error
        raise
