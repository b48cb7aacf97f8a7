"""The timed parts of the model benchmark. Each runs kvplug beside the peers, or beside itself without one feature."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from statistics import fmean

from kvplug import Completion
from kvplug.runtime.speculative.drafts import LOOKUP
from kvplug_bench.clocks import runtime_clock
from kvplug_bench.harness import OURS, Implementation, Result, measure
from kvplug_bench.model.bench import Bench
from kvplug_bench.model.ours import Ours
from kvplug_bench.model.peer import Answer, Peer, Request, Stream

DECODE_ROUNDS_FACTOR = 5  # a run of decode takes only a fraction of a second
TRIAL_SECONDS = 1  # for each setting of a peer, unless one run takes longer
MAX_TRIALS = 5

Ways = Iterable[tuple[str, Implementation]]


def decode(bench: Bench) -> Iterator[Result]:
    for context in bench.sizes.contexts:
        yield _decode(bench, f"Decode at context {context:,}", bench.workloads.passage(context))


def prefill(bench: Bench) -> Iterator[Result]:
    for length in bench.sizes.prefills:
        yield _answer(bench, f"Prefill of {length:,}", [Request(bench.workloads.passage(length), 1)], length)


def first_token(bench: Bench) -> Iterator[Result]:
    length = bench.sizes.prompt
    yield _answer(bench, f"First token of a prompt of {length:,}", [Request(bench.workloads.passage(length), 1)])


def throughput(bench: Bench) -> Iterator[Result]:
    requests = bench.workloads.mixed(bench.sizes)
    tokens = sum(request.new_tokens for request in requests)
    yield _answer(bench, f"{len(requests)} requests of mixed lengths", requests, tokens)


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
    yield _beside_itself(name, cached, {"no shared prefix": uncached}, bench.rounds)


def speculation(bench: Bench) -> Iterator[Result]:
    prompt, count = bench.workloads.copying(bench.sizes.copied)
    latest: dict[Ours, Completion] = {}

    def answer(engine: Ours) -> list[list[int]]:
        (latest[engine],) = engine.generate([prompt], max_new_tokens=count, stop_tokens=[])
        return [latest[engine].tokens]

    drafting = Ours(bench.folder, threads=bench.threads, draft=LOOKUP)
    ours, plain = (recording(partial(answer, engine), engine.clear_cache) for engine in (drafting, bench.ours))
    name = f"Copying {count} tokens, with drafts by lookup"
    result = _beside_itself(name, ours, {"plain decoding": plain}, bench.rounds, count)
    stats = latest[drafting].stats
    yield result | {"note": f"{stats.accepted} of {stats.drafted} drafts accepted" if stats else ""}


def _decode(bench: Bench, name: str, prompt: list[int]) -> Result:
    steps = bench.sizes.decode_steps
    request = Request(prompt, 1 + steps)

    def ways(peer: Peer) -> Ways:
        return ((setting, _after_first_token(stream)) for setting, stream in peer.ways_to_stream(request))

    ours = _after_first_token(bench.ours.prefilled(request))
    return _beside_peers(
        name, ours, {peer.name: ways(peer) for peer in bench.peers}, DECODE_ROUNDS_FACTOR * bench.rounds, steps
    )


def _answer(bench: Bench, name: str, requests: Sequence[Request], tokens: int = 0) -> Result:
    def ways(peer: Peer) -> Ways:
        return ((setting, recording(answer)) for setting, answer in peer.ways_to_answer(requests))

    ours = recording(partial(bench.ours.answer, requests))
    return _beside_peers(name, ours, {peer.name: ways(peer) for peer in bench.peers}, bench.rounds, tokens)


def _beside_peers(name: str, ours: Implementation, peers: Mapping[str, Ways], rounds: int, tokens: int) -> Result:
    """Compare kvplug with each peer in its fastest setting. The trials also bring each side's memory in."""
    best = {peer: min(ways, key=lambda way: _trial(way[1])) for peer, ways in peers.items()}
    _trial(ours)
    result = compare(name, ours, {peer: way for peer, (_, way) in best.items()}, rounds, tokens)
    settings = {peer: setting for peer, (setting, _) in best.items()}
    return result | {"settings": settings, "note": f"With {settings[result['peer_name']]}"}


def _beside_itself(
    name: str, ours: Implementation, plain: Mapping[str, Implementation], rounds: int, tokens: int = 0
) -> Result:
    measure({OURS: ours, **plain}, 1, runtime_clock)  # not counted: it brings memory in
    return compare(name, ours, plain, rounds, tokens)


def _trial(implementation: Implementation) -> float:
    """Return the time of the fastest of a few runs."""
    seconds: list[float] = []
    while sum(seconds) < TRIAL_SECONDS and len(seconds) < MAX_TRIALS:
        seconds.append(runtime_clock(implementation))
    return min(seconds)


def compare(
    name: str, ours: Implementation, peers: Mapping[str, Implementation], rounds: int, tokens: int = 0
) -> Result:
    """Time kvplug against the fastest peer. The figures are rates if a run makes `tokens`, or else times."""
    timings = measure({OURS: ours, **peers}, rounds, runtime_clock, alternate=True)
    figures = {side: tokens / timings.median(side) for side in timings} if tokens else timings.medians(1e3)
    speed = timings.against_fastest(peers)
    fastest = speed["fastest_peer"]
    return {
        "name": name,
        "unit": "tokens/s" if tokens else "ms",
        "ours": figures[OURS],
        "peer": figures[fastest],
        "peer_name": fastest,
        "peers": {peer: figures[peer] for peer in peers},
        "ratio": speed["speedup"],
        "spread": speed["speedup_range"],
        "rounds": rounds,
        "agreement": fmean(one == other for one, other in zip(ours.output(), peers[fastest].output(), strict=True)),
        "note": "",
    }


def recording(answer: Answer, prepare: Callable[[], object] = lambda: None) -> Implementation:
    """Return an implementation whose output is the answers of its last run."""
    answers: list[list[int]] = []

    def run() -> None:
        answers[:] = answer()

    return Implementation(run, lambda: answers, prepare=prepare)


def _after_first_token(stream: Stream) -> Implementation:
    """Return an implementation that streams an answer, of which the first token is not timed."""
    started: list[Iterator[int]] = []

    def start() -> None:
        tokens = stream()
        started.append(chain([next(tokens)], tokens))

    return recording(lambda: [list(started.pop())], prepare=start)


WITH_PEER = {"decode": decode, "prefill": prefill, "first-token": first_token, "throughput": throughput}
WITHOUT_PEER = {"prefix": prefix, "speculation": speculation}
PARTS = WITH_PEER | WITHOUT_PEER
