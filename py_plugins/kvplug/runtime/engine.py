"""Running the scheduler's steps on a model."""

import heapq
from collections import deque
from collections.abc import Mapping
from numbers import Integral

from kvplug.backends.base import Model, ModelRunner
from kvplug.dtypes import Array
from kvplug.errors import KvplugError, NonFiniteLogitsError, check_number
from kvplug.model.folder import Manifest
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.request import Request
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.speculative.drafts import Drafter, Tree

LEAST_CACHE_BYTES = 1 << 30  # room for prefixes, however little the requests need


class Engine:
    """Any thread may `add` at any time. The rest is for one thread at a time."""

    def __init__(
        self, model: Model, cache_tokens: int | None = None, drafter: Drafter | None = None, draft_tokens: int = 0
    ) -> None:
        self._model, self._drafter, self._draft_tokens = model, drafter, draft_tokens
        # Read once, for the memory that is free later is less by the pool.
        limits = drafter.narrowed(model.limits) if drafter else model.limits
        least = LEAST_CACHE_BYTES // (model.manifest.spec.bytes_per_token * limits.block_size)
        self._least_blocks = min(least, limits.max_batch * limits.blocks_for(limits.max_context))
        if cache_tokens is not None:
            check_number("cache_tokens", cache_tokens, Integral, 1, limits.max_blocks * limits.block_size)
            self._least_blocks = blocks = limits.blocks_for(int(cache_tokens))
            remedy = "Lower max_new_tokens, shorten the prompt, or raise cache_tokens."
            limits = limits._replace(max_blocks=blocks, usual_blocks=blocks, remedy=remedy)
        self.limits, self.scheduler = limits, Scheduler(limits, 0)
        self._runner: ModelRunner | None = None
        self._is_spoilt = False  # by a step that did not end: blocks that count as cached were not written
        self._arrivals: deque[Request] = deque()
        self._longest: list[int] = []  # a batch of the largest `max_cached`, of which some may have finished

    def check_fits(self, name: str, max_cached: int) -> None:
        if max_cached > (most := self.limits.max_blocks * self.limits.block_size):
            raise KvplugError(
                f"{name} needs a cache of {max_cached} tokens, but there can be at most {most}. {self.limits.remedy}"
            )

    def add(self, request: Request) -> None:
        """It must fit."""
        self._arrivals.append(request)

    def step(self) -> None:
        """If the model fails, so do the requests that it was running. If it is interrupted, they start again."""
        try:
            runner = self._ready_runner()
            if segments := self.scheduler.plan():
                self._run(runner, segments)
        except BaseException as error:
            # The pool stays. The traceback may hold it for long, and a GPU may have no room for another.
            self._is_spoilt = True
            if not isinstance(error, Exception):
                raise
            for request in list(self.scheduler.running or self.scheduler.waiting):
                request.fail(error)

    def clear_cache(self) -> None:
        if not self._is_spoilt:
            self.scheduler.retire()
            self.scheduler.blocks.evict_all()

    def _ready_runner(self) -> ModelRunner:
        if self._runner and not (self._arrivals or self._is_spoilt):
            return self._runner
        while self._arrivals:
            self.scheduler.waiting.append(self._arrivals[0])
            self._longest = heapq.nlargest(self.limits.max_batch, [*self._longest, self._arrivals.popleft().max_cached])
        if self._runner and not self._is_spoilt and self._wanted_blocks() <= self._runner.num_blocks:
            return self._runner
        requests = dict.fromkeys([*self.scheduler.running, *self.scheduler.waiting])
        unfinished = [request for request in requests if not request.finished]
        self._longest = heapq.nlargest(self.limits.max_batch, (request.max_cached for request in unfinished))
        blocks = self._wanted_blocks()
        if self._runner and self._runner.num_blocks < blocks:
            self._runner = None  # so that there are never two
        if self._is_spoilt or not self._runner:
            self.scheduler = Scheduler(self.limits, self._runner.num_blocks if self._runner else blocks, unfinished)
            self._is_spoilt = False
        if not self._runner:
            if self._drafter:
                self._drafter.resize(blocks)
            self._runner = self._model.runner(blocks)
        return self._runner

    def _wanted_blocks(self) -> int:
        """Enough for the longest at once. It doubles, since what a smaller pool held is computed again."""
        limits = self.limits
        needs = [*map(limits.blocks_for, self._longest)] or [1]
        blocks = max(self._least_blocks, 1)
        while blocks < sum(needs):
            blocks *= 2
        if needs[0] <= limits.usual_blocks:
            return min(blocks, limits.usual_blocks)
        return needs[0]

    def _run(self, runner: ModelRunner, segments: dict[Request, Segment]) -> None:
        trees = self._drafts(segments)
        for request, tree in trees.items():
            parents = None if tree.is_chain else tree.parents
            segments[request] = segments[request]._replace(tokens=tree.tokens, logits=len(tree.tokens), parents=parents)
        packed = list(segments.values())
        if not any(segment.logits for segment in packed):
            packed[0] = packed[0]._replace(logits=1)  # a model gives at least one row
        rows = runner.run(pack_step(packed, runner.block_size))

        last_nodes = {}
        for request, segment in segments.items():
            own, rows = rows[: segment.logits], rows[segment.logits :]
            if segment.logits:
                branch = _follow(request, trees.get(request) or Tree(request.tokens[-1]), own, self._model.manifest)
                if moves := _moves(segment, branch, runner.block_size):
                    runner.move_rows(moves)
                self.scheduler.advance(request, len(branch) - 1)
                last_nodes[request] = branch[-1]
        if self._drafter:
            self._drafter.follow(last_nodes)
        self.scheduler.retire()

    def _drafts(self, segments: dict[Request, Segment]) -> Mapping[Request, Tree]:
        if not self._drafter:
            return {}
        budgets, trees = dict(self.scheduler.draft_budgets(segments, self._draft_tokens)), {}
        for request, branches in self._drafter.propose(segments, budgets).items():
            trees[request] = tree = Tree(request.tokens[-1], budgets[request])
            for branch in branches if self._model.manifest.speculative else branches[:1]:
                tree.add(branch)
            request.drafted += len(tree.tokens) - 1
        return trees


def _follow(request: Request, tree: Tree, rows: Array, manifest: Manifest) -> list[int]:
    """The nodes of the accepted branch.

    Every token is chosen from the model's own logits, just as without drafts. A draft that is the same token only
    means that the next logits are there already. So neither the distribution nor a seed's answer can change.
    """
    branch = [0]
    while True:
        try:
            request.take(rows[branch[-1]])
        except NonFiniteLogitsError as error:
            request.fail(KvplugError(f"{error} {_non_finite_cause(manifest)}"))
        except Exception as error:
            request.fail(error)
        if request.finished or (node := tree.child(branch[-1], request.tokens[-1])) is None:
            return branch
        request.accepted += 1
        branch.append(node)


def _non_finite_cause(manifest: Manifest) -> str:
    """Return the likely cause of NaN or infinite logits in this model, and its remedy."""
    overflow = "The likely cause is an overflow of {}, whose largest value is 65,504."
    has_float16_cache = any(cache.dtype == "float16" for cache in manifest.caches)
    if manifest.dtype == "float16":
        return f"{overflow.format('float16')} Export the model with --dtype bfloat16."
    if has_float16_cache:
        return (
            f"{overflow.format('its float16 cache')} "
            "Export the model with --kv-cache bfloat16, or with --dtype bfloat16 and no --kv-cache."
        )
    return "Its weights may be damaged. Check them with `kvplug compare`."


def _moves(segment: Segment, branch: list[int], block_size: int) -> list[tuple[int, int]]:
    """A draft was stored in its turn, and belongs at its depth."""

    def slot(offset: int) -> int:
        block, row = divmod(segment.start + offset, block_size)
        return segment.blocks[block] * block_size + row

    return [(slot(node), slot(depth)) for depth, node in enumerate(branch) if node != depth]
