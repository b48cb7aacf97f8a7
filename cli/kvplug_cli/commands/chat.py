import json
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Event
from typing import Annotated

import typer

import kvplug
from kvplug.errors import KvplugError
from kvplug.model.folder import CHAT_TEMPLATE
from kvplug.runtime.results import Completion, joined
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS
from kvplug_cli import answering
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, CacheTokens, Draft, DraftTokens
from kvplug_cli.prompt_files import trimmed
from kvplug_cli.sampling_flags import with_sampling_flags
from kvplug_cli.text import print_answer, printable


@with_sampling_flags
def chat(
    options: Options,
    model: answering.Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: answering.MaxNewTokens = 512,
    backend: answering.Backend = BackendName.cpu,
    threads: answering.Threads = None,
    cache_tokens: CacheTokens = None,
    draft: Draft = None,
    draft_tokens: DraftTokens = DEFAULT_DRAFTS,
    as_json: Annotated[bool, typer.Option("--json", help="Print each answer as a line of JSON.")] = False,
) -> None:
    """Talk with a model, a message a line. /reset starts again, Ctrl-C ends an answer, and Ctrl-D leaves."""
    options["max_new_tokens"] = max_new_tokens
    params = SamplingParams(**options)
    if not (model_folder(model) / CHAT_TEMPLATE).is_file():
        raise KvplugError(f"{model} has no chat template. Use `kvplug generate` for plain text.")
    llm = answering.open_llm(model, backend, threads, cache_tokens, draft, draft_tokens)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Bad options, and a system message that the template has no place for, are refused before anyone types.
    llm.batch().add([*opening, {"role": "user", "content": "Hi"}], params)  # the batch is dropped, so it never runs
    history = opening
    for line in _lines():
        if line == "/reset":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            history = [*asked, {"role": "assistant", "content": _answer(llm, asked, params, as_json)}]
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
            line = input("> " if is_terminal else "")
        except EOFError:
            print(end="\n" if is_terminal else "")
            return
        except UnicodeDecodeError:
            raise KvplugError(f"The input is not in {sys.stdin.encoding}.") from None
        if line := trimmed(line):
            yield line


def _answer(llm: "kvplug.LLM", messages: list[dict[str, str]], params: SamplingParams, as_json: bool) -> str:
    """Print the model's answer, or as much of it as comes before Ctrl-C, and return its text."""
    batch = llm.batch()
    chunks = []
    batch.add(messages, params)
    with _ctrl_c() as pressed:
        while batch and not pressed.is_set():
            for chunk in batch.step():
                chunks.append(chunk)
                if not as_json:
                    print_answer(chunk.text)
    answer = joined(chunks) if chunks else Completion("", [], "length")
    unfinished = {"finish_reason": None} if batch else {}
    print(json.dumps(answering.json_fields(answer) | unfinished) if as_json else "", flush=True)
    if answer.stats and not as_json:
        answering.print_stats([answer.stats])
    return answer.text


@contextmanager
def _ctrl_c() -> Iterator[Event]:
    """At a terminal, make Ctrl-C set an event. An exception in the middle of a step would cost the cache."""
    pressed = Event()
    with ExitStack() as stack:
        if sys.stdin.isatty():
            before = signal.signal(signal.SIGINT, lambda *_: pressed.set())
            stack.callback(signal.signal, signal.SIGINT, before)
        yield pressed
