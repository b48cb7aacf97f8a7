"""What is measured, and what it is held to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from kvplug import Stats
from kvplug.errors import KvplugError
from kvplug.model.folder import read_manifest
from kvplug.runtime.speculative.drafts import LOOKUP
from kvplug_bench.model.engines import PEER, Engine, Ours, Peer
from kvplug_bench.model.race import Lap, Row, race, timed
from kvplug_bench.model.workloads import Request, Sizes, Workloads, static_batches

SHORT_LAPS = 5  # times as many rounds where a lap takes a fraction of a second


@dataclass
class Bench:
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
        return Ours(self.folder, self.threads)

    @cached_property
    def peer(self) -> Peer:
        if self.peer_folder is None:
            raise KvplugError(f"That part needs --peer: a folder that {PEER}'s builder made from the same weights.")
        return Peer(self.peer_folder, self.threads, read_manifest(self.folder).vocab_size)


def decode(bench: Bench) -> Iterator[Row]:
    def lap(stream: Callable[[], Iterator[int]]) -> Lap:
        tokens = stream()
        first = next(tokens)
        return timed(lambda: [[first, *tokens]])

    steps = bench.sizes.decode_steps
    for context, target in zip(bench.sizes.contexts, (1.0, 1.2), strict=True):
        request = Request(bench.workloads.passage(context), 1 + steps)
        ours, peer = (partial(lap, engine.prefilled(request)) for engine in (bench.ours, bench.peer))
        yield race(ours, peer, SHORT_LAPS * bench.rounds).row(f"Decode at context {context:,}", PEER, target, steps)


def first_token(bench: Bench) -> Iterator[Row]:
    requests = [Request(bench.workloads.passage(bench.sizes.prompt), 1)]
    ours, peer = (partial(_lap, engine, requests) for engine in (bench.ours, bench.peer))
    yield race(ours, peer, bench.rounds).row(f"First token of a prompt of {bench.sizes.prompt:,}", PEER, 1.2)


def throughput(bench: Bench) -> Iterator[Row]:
    requests = bench.workloads.mixed(bench.sizes)
    plans = static_batches(requests, bench.sizes.peer_batches)

    def peer_lap(plan: str) -> Lap:
        laps = [_lap(bench.peer, [requests[index] for index in batch]) for batch in plans[plan]]
        answers = {
            index: answer
            for batch, lap in zip(plans[plan], laps, strict=True)
            for index, answer in zip(batch, lap.answers, strict=True)
        }
        return Lap(sum(lap.seconds for lap in laps), [answers[index] for index in range(len(requests))])

    best = min(plans, key=lambda plan: peer_lap(plan).seconds)
    result = race(partial(_lap, bench.ours, requests), partial(peer_lap, best), bench.rounds)
    tokens, note = sum(count for _, count in requests), f"The peer's fastest of {len(plans)} plans: {best}"
    yield result.row(f"{len(requests)} requests of mixed lengths", PEER, 1.5, tokens, note)


def prefix(bench: Bench) -> Iterator[Row]:
    llm, sizes, passage = bench.ours.llm, bench.sizes, bench.workloads.passage
    first, second = (passage(sizes.prefix) + passage(sizes.question, start) for start in (0, sizes.question))

    def first_token_of(prompt: list[int]) -> list[list[int]]:
        return [answer.tokens for answer in llm.generate([prompt], max_new_tokens=1)]

    def lap(earlier: list[int]) -> Lap:
        llm.clear_cache()
        first_token_of(earlier)
        return timed(partial(first_token_of, second))

    result = race(partial(lap, first), partial(lap, first[-1:]), bench.rounds)
    name = f"First token of {sizes.question} new tokens after a shared prefix of {sizes.prefix:,}"
    yield result.row(name, "no shared prefix", 10.0)


def speculation(bench: Bench) -> Iterator[Row]:
    prompt, count = bench.workloads.copying(bench.sizes.copied)
    stats: dict[Ours, Stats | None] = {}

    def lap(engine: Ours) -> Lap:
        def answer() -> list[list[int]]:
            (completion,) = engine.llm.generate([prompt], max_new_tokens=count, stop_tokens=[])
            stats[engine] = completion.stats
            return [completion.tokens]

        engine.llm.clear_cache()
        return timed(answer)

    drafting = Ours(bench.folder, bench.threads, LOOKUP)
    result = race(partial(lap, drafting), partial(lap, bench.ours), bench.rounds)
    note = f"{last.accepted} of {last.drafted} drafts accepted" if (last := stats[drafting]) else ""
    yield result.row(f"Copying {count} tokens, with drafts by lookup", "plain decoding", 1.5, count, note)


def _lap(engine: Engine, requests: Sequence[Request]) -> Lap:
    return timed(partial(engine.answer, requests))


Part = Callable[[Bench], Iterator[Row]]
WITH_PEER: dict[str, Part] = {"decode": decode, "first-token": first_token, "throughput": throughput}
ALONE: dict[str, Part] = {"prefix": prefix, "speculation": speculation}
PARTS = WITH_PEER | ALONE
