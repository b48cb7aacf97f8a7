"""Running many sequences to their ends over one pool of blocks."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.model import Limits, Pool
from kvplug.runtime.pools import Pools
from kvplug.step import Segment, pack_step


@dataclass
class Request:
    index: int
    tokens: list[int]
    max_cached: int  # the most tokens that it can come to have in the cache
    cached: int = 0
    finished: bool = False
    blocks: list[int] = field(default_factory=list)


def run_batch(pools: Pools, requests: Sequence[Request]) -> Iterator[tuple[Request, Array]]:
    """Yield a request whenever the logits for its next token are ready. The caller appends a token, or finishes it.

    A request starts once the pool can hold it at its longest, so none ever runs out of blocks.
    """
    if not requests:
        return
    limits = pools.limits
    needs = {request.index: limits.blocks_for(request.max_cached) for request in requests}
    with pools.borrowed(_pool_blocks(limits, list(needs.values()))) as pool:
        yield from _run_in(pool, limits, requests, needs)


def _run_in(
    pool: Pool, limits: Limits, requests: Sequence[Request], needs: dict[int, int]
) -> Iterator[tuple[Request, Array]]:
    free = list(reversed(range(pool.num_blocks)))
    waiting = deque(requests)
    running: list[Request] = []
    while waiting or running:
        spare = pool.num_blocks - sum(needs[request.index] for request in running)
        while waiting and len(running) < limits.max_batch and needs[waiting[0].index] <= spare:
            spare -= needs[waiting[0].index]
            running.append(waiting.popleft())

        segments = _next_segments(running, free, limits)
        rows = pool.run(pack_step(segments, pool.block_size))
        for request, segment, logits in zip(running, segments, rows, strict=False):
            request.cached += len(segment.tokens)
            if request.cached == len(request.tokens):
                yield request, logits
            if request.finished:
                free += request.blocks
        running = [request for request in running if not request.finished]


def _next_segments(running: Sequence[Request], free: list[int], limits: Limits) -> list[Segment]:
    """Work for the first requests. Those that decode started first, so a long prompt cannot crowd them out."""
    segments, room = [], limits.max_tokens
    for request in running:
        if limits.hides_length(request.cached, len(request.tokens)):
            request.cached = 0  # its keys were rotated with the short factors
        tokens = request.tokens[request.cached : request.cached + room]
        if not tokens or limits.hides_length(request.cached + len(tokens), len(request.tokens)):
            break
        room -= len(tokens)
        while len(request.blocks) < limits.blocks_for(request.cached + len(tokens)):
            request.blocks.append(free.pop())
        segments.append(Segment(tokens, request.cached, request.blocks))
    return segments


def _pool_blocks(limits: Limits, needs: list[int]) -> int:
    """Enough for the longest requests at once."""
    needs = sorted(needs, reverse=True)
    if needs[0] > limits.max_blocks:
        raise KvplugError(
            f"A sequence needs a cache of {needs[0] * limits.block_size} tokens, but there can be at most "
            f"{limits.max_blocks * limits.block_size}. {limits.remedy}"
        )
    return max(needs[0], min(sum(needs[: limits.max_batch]), limits.usual_blocks))
