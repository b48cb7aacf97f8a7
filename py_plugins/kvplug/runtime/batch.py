"""Running many sequences to their ends over one pool of blocks."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.memory import physical_bytes
from kvplug.ort.model import OrtModel, OrtPool
from kvplug.step import Segment, pack_step

BLOCK_SIZE = 16
MAX_SEQUENCES = 64
MAX_STEP_TOKENS = 1024


@dataclass
class Request:
    index: int
    tokens: list[int]
    max_cached: int  # the most tokens that it can come to have in the cache
    cached: int = 0
    finished: bool = False
    blocks: list[int] = field(default_factory=list)

    @property
    def max_blocks(self) -> int:
        return blocks_for(self.max_cached)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def run_batch(model: OrtModel, requests: Sequence[Request]) -> Iterator[tuple[Request, Array]]:
    """Yield a request whenever the logits for its next token are ready. The caller appends a token, or finishes it.

    A request starts once the pool can hold it at its longest, so none ever runs out of blocks.
    """
    if not requests:
        return
    pool = OrtPool(model, _pool_blocks(model, requests), BLOCK_SIZE)
    free = list(reversed(range(pool.num_blocks)))
    waiting = deque(requests)
    running: list[Request] = []
    while waiting or running:
        spare = pool.num_blocks - sum(request.max_blocks for request in running)
        while waiting and len(running) < MAX_SEQUENCES and waiting[0].max_blocks <= spare:
            spare -= waiting[0].max_blocks
            running.append(waiting.popleft())

        segments = _next_segments(running, free)
        for request, segment, logits in zip(running, segments, pool.run(pack_step(segments, BLOCK_SIZE)), strict=False):
            request.cached += len(segment.tokens)
            if request.cached == len(request.tokens):
                yield request, logits
            if request.finished:
                free += request.blocks
        running = [request for request in running if not request.finished]


def _next_segments(running: Sequence[Request], free: list[int]) -> list[Segment]:
    """Work for the first requests. Those that decode started first, so a long prompt cannot crowd them out."""
    segments, room = [], MAX_STEP_TOKENS
    for request in running:
        if not (tokens := request.tokens[request.cached : request.cached + room]):
            break
        room -= len(tokens)
        while len(request.blocks) < blocks_for(request.cached + len(tokens)):
            request.blocks.append(free.pop())
        segments.append(Segment(tokens, request.cached, request.blocks))
    return segments


def _pool_blocks(model: OrtModel, requests: Sequence[Request]) -> int:
    """Pages are only touched as tokens arrive, so room that is never used costs nothing."""
    needs = sorted((request.max_blocks for request in requests), reverse=True)
    block_bytes = model.manifest.cache_bytes_per_token * BLOCK_SIZE
    affordable = physical_bytes() // block_bytes
    if needs[0] > affordable:
        raise KvplugError(
            f"The cache for {needs[0] * BLOCK_SIZE} tokens takes {needs[0] * block_bytes / 2**30:.1f} GiB, which is "
            "more than this machine's memory. Lower max_new_tokens, or shorten the prompt."
        )
    return max(needs[0], min(sum(needs[:MAX_SEQUENCES]), affordable // 2))
