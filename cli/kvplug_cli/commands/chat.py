import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

import kvplug
from kvplug.errors import KvplugError
from kvplug.model.folder import CHAT_TEMPLATE
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS
from kvplug_cli import answering
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, CacheTokens, Draft, DraftTokens
from kvplug_cli.prompt_files import trimmed
from kvplug_cli.text import print_answer, printable

if TYPE_CHECKING:
    from kvplug.runtime.prompts import Options


def chat(
    model: answering.Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: answering.MaxNewTokens = 512,
    temperature: answering.Temperature = 0.0,
    top_k: answering.TopK = 0,
    top_p: answering.TopP = 1.0,
    seed: answering.Seed = None,
    stop: answering.Stop = None,
    backend: answering.Backend = BackendName.cpu,
    threads: answering.Threads = None,
    cache_tokens: CacheTokens = None,
    draft: Draft = None,
    draft_tokens: DraftTokens = DEFAULT_DRAFTS,
    as_json: Annotated[bool, typer.Option("--json", help="Print each answer as a line of JSON.")] = False,
) -> None:
    """Talk with a model, a message a line. /reset starts again, Ctrl-C ends an answer, and Ctrl-D leaves."""
    if not (model_folder(model) / CHAT_TEMPLATE).is_file():
        raise KvplugError(f"{model} has no chat template. Use `kvplug generate` for plain text.")
    llm = answering.open_llm(model, backend, threads, cache_tokens, draft, draft_tokens)
    options: Options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": stop or (),
    }
    # Bad options, and a system message that the template has no place for, are refused before anyone types.
    llm.stream([], **options)
    opening = [] if system is None else [{"role": "system", "content": system}]
    if opening:
        batch = llm.batch()
        batch.cancel(batch.add([*opening, {"role": "user", "content": "Hi"}], max_new_tokens=1))
    history = opening
    for line in _lines():
        if line == "/reset":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": _answer(llm, asked, options, as_json)}]
        except KvplugError as error:
            if not sys.stdin.isatty():
                raise
            print(printable(f"kvplug: {error} The message was left out; /reset starts again."), file=sys.stderr)


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # gives input() editing and history
    while True:
        try:
            line = input("> " * is_terminal)
        except EOFError:
            print(end="\n" * is_terminal)
            return
        except UnicodeDecodeError:
            raise KvplugError(f"The input is not in {sys.stdin.encoding}.") from None
        if line := trimmed(line):
            yield line


def _answer(llm: "kvplug.LLM", messages: list[dict[str, str]], options: "Options", as_json: bool) -> str:
    batch, chunks = llm.batch(), []
    index = batch.add(messages, **options)
    with _ctrl_c() as pressed:
        while batch and not pressed.is_set():
            for chunk in batch.step():
                chunks.append(chunk)
                if not as_json:
                    print_answer(chunk.text)
    batch.cancel(index)
    text, tokens = "".join(chunk.text for chunk in chunks), [chunk.token for chunk in chunks]
    reason, stats = (chunks[-1].finish_reason, chunks[-1].stats) if chunks else (None, None)
    result = {"text": text, "tokens": tokens, "finish_reason": reason, "stats": stats and asdict(stats)}
    print(json.dumps(result) if as_json else "", flush=True)
    if stats and not as_json:
        answering.print_report([stats])
    return text


@contextmanager
def _ctrl_c() -> Iterator[Event]:
    """At a terminal it only sets the event: an exception in the middle of a step would cost the cache."""
    pressed, before = Event(), signal.getsignal(signal.SIGINT)
    if not sys.stdin.isatty():
        yield pressed
        return
    signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
