"""The parts of the model benchmark. Each times kvplug beside the peer, or beside itself without one feature."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from statistics import fmean

from kvplug import Completion
from kvplug.errors import KvplugError
from kvplug.model.folder import read_manifest
from kvplug.runtime.speculative.drafts import LOOKUP
from kvplug_bench.clocks import host_clock
from kvplug_bench.harness import OURS, Implementation, Result, measure
from kvplug_bench.model.ours import Ours
from kvplug_bench.model.workloads import Request, Sizes, Workloads, static_batches
from kvplug_bench.peers.genai import PEER, Genai

DECODE_ROUNDS_FACTOR = 5  # a run of decode takes only a fraction of a second


@dataclass
class Bench:
    """What the parts share."""

    folder: Path
    peer_folder: Path | None
    threads: int
    rounds: int
    sizes: Sizes

    @cached_property
    def workloads(self) -> Workloads:
        return Workloads(self.folder)

    @cached_property
    def ours(self) -> Ours:
        return Ours(self.folder, threads=self.threads)

    @cached_property
    def peer(self) -> Genai:
        if self.peer_folder is None:
            raise KvplugError(f"That part needs --peer: a folder that {PEER}'s builder made from the same weights.")
        return Genai(self.peer_folder, self.threads, read_manifest(self.folder).vocab_size)


def decode(bench: Bench) -> Iterator[Result]:
    steps = bench.sizes.decode_steps
    for context in bench.sizes.contexts:
        request = Request(bench.workloads.passage(context), 1 + steps)
        ours, peer = (_after_first_token(engine.prefilled(request)) for engine in (bench.ours, bench.peer))
        yield compare(f"Decode at context {context:,}", ours, peer, PEER, DECODE_ROUNDS_FACTOR * bench.rounds, steps)


def first_token(bench: Bench) -> Iterator[Result]:
    requests = [Request(bench.workloads.passage(bench.sizes.prompt), 1)]
    ours, peer = (recording(partial(engine.answer, requests)) for engine in (bench.ours, bench.peer))
    yield compare(f"First token of a prompt of {bench.sizes.prompt:,}", ours, peer, PEER, bench.rounds)


def throughput(bench: Bench) -> Iterator[Result]:
    requests = bench.workloads.mixed(bench.sizes)
    plans = static_batches(requests, bench.sizes.peer_batches)

    def answer_in_batches(plan: str) -> list[list[int]]:
        answers: dict[int, list[int]] = {}
        for batch in plans[plan]:
            answers.update(zip(batch, bench.peer.answer([requests[index] for index in batch]), strict=True))
        return [answers[index] for index in range(len(requests))]

    best = min(plans, key=lambda plan: host_clock(Implementation(partial(answer_in_batches, plan))))
    ours = recording(partial(bench.ours.answer, requests))
    peer = recording(partial(answer_in_batches, best))
    tokens = sum(request.new_tokens for request in requests)
    result = compare(f"{len(requests)} requests of mixed lengths", ours, peer, PEER, bench.rounds, tokens)
    yield result | {"note": f"The peer's fastest of {len(plans)} plans: {best}"}


def prefix(bench: Bench) -> Iterator[Result]:
    sizes = bench.sizes
    shared = bench.workloads.passage(sizes.prefix)
    first, second = (shared + bench.workloads.passage(sizes.question, start) for start in (0, sizes.question))

    def first_token_of(prompt: list[int]) -> list[list[int]]:
        return [answer.tokens for answer in bench.ours.generate([prompt], max_new_tokens=1)]

    def cache_only(prompt: list[int]) -> None:
        bench.ours.clear_cache()
        first_token_of(prompt)

    cached = recording(partial(first_token_of, second), prepare=partial(cache_only, first))
    uncached = recording(partial(first_token_of, second), prepare=partial(cache_only, first[-1:]))
    name = f"First token of {sizes.question} new tokens after a shared prefix of {sizes.prefix:,}"
    yield compare(name, cached, uncached, "no shared prefix", bench.rounds)


def speculation(bench: Bench) -> Iterator[Result]:
    prompt, count = bench.workloads.copying(bench.sizes.copied)
    latest: dict[Ours, Completion] = {}

    def answer(engine: Ours) -> list[list[int]]:
        (latest[engine],) = engine.generate([prompt], max_new_tokens=count, stop_tokens=[])
        return [latest[engine].tokens]

    drafting = Ours(bench.folder, threads=bench.threads, draft=LOOKUP)
    ours, plain = (recording(partial(answer, engine), engine.clear_cache) for engine in (drafting, bench.ours))
    name = f"Copying {count} tokens, with drafts by lookup"
    result = compare(name, ours, plain, "plain decoding", bench.rounds, count)
    stats = latest[drafting].stats
    yield result | {"note": f"{stats.accepted} of {stats.drafted} drafts accepted" if stats else ""}


def compare(
    name: str, ours: Implementation, peer: Implementation, peer_name: str, rounds: int, tokens: int = 0
) -> Result:
    """Time both sides, and compare their answers. The figures are rates if a run makes `tokens`, or else times."""
    sides = {OURS: ours, peer_name: peer}
    measure(sides, 1, host_clock)  # not counted: it brings memory in
    timings = measure(sides, rounds, host_clock, alternate=True)
    figures = {side: tokens / timings.median(side) for side in sides} if tokens else timings.medians(1e3)
    speed = timings.against_fastest([peer_name])
    return {
        "name": name,
        "unit": "tokens/s" if tokens else "ms",
        "ours": figures[OURS],
        "peer": figures[peer_name],
        "peer_name": peer_name,
        "ratio": speed["speedup"],
        "spread": speed["speedup_range"],
        "rounds": rounds,
        "agreement": fmean(one == other for one, other in zip(ours.output(), peer.output(), strict=True)),
        "note": "",
    }


def recording(answer: Callable[[], list[list[int]]], prepare: Callable[[], object] = lambda: None) -> Implementation:
    """Return an implementation whose output is the answers of all its runs."""
    answers: list[list[int]] = []
    return Implementation(lambda: answers.extend(answer()), lambda: answers, prepare=prepare)


def _after_first_token(stream: Callable[[], Iterator[int]]) -> Implementation:
    """Return an implementation that streams an answer, of which the first token is not timed."""
    started: list[Iterator[int]] = []

    def start() -> None:
        tokens = stream()
        started.append(chain([next(tokens)], tokens))

    return recording(lambda: [list(started.pop())], prepare=start)


WITH_PEER = {"decode": decode, "first-token": first_token, "throughput": throughput}
WITHOUT_PEER = {"prefix": prefix, "speculation": speculation}
PARTS = WITH_PEER | WITHOUT_PEER
