"""The engine's step: schedule, run the model, sample, and return the outputs."""

import heapq
from collections import deque
from numbers import Integral

from kvplug.backends.base import Model, ModelRunner
from kvplug.dtypes import Array
from kvplug.errors import KvplugError, NonFiniteLogitsError, RequestError, check_number
from kvplug.model.folder import Manifest
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.results import Chunk
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Drafter, Tree, compaction_moves

MIN_CACHE_BYTES = 1 << 30  # room for prefixes, however little the requests need
INTERRUPTED = "It was interrupted in the middle of a token."

Output = Chunk | RequestError


class Engine:
    """Runs sequences in a continuous batch. Any thread may `add`; the rest is for one thread at a time."""

    def __init__(
        self, model: Model, cache_tokens: int | None = None, drafter: Drafter | None = None, draft_tokens: int = 0
    ) -> None:
        self._model = model
        self._drafter = drafter
        self._draft_tokens = draft_tokens
        # The limits are read once, because the cache itself will lower the free memory that they come from.
        limits = drafter.shared_limits(model.limits) if drafter else model.limits
        min_blocks = MIN_CACHE_BYTES // (model.manifest.spec.bytes_per_token * limits.block_size)
        self._min_blocks = min(min_blocks, limits.max_batch * limits.blocks_for(limits.max_context))
        if cache_tokens is not None:
            check_number("cache_tokens", cache_tokens, Integral, 1, limits.max_blocks * limits.block_size)
            self._min_blocks = limits.blocks_for(int(cache_tokens))
            limits = limits._replace(
                max_blocks=self._min_blocks,
                usual_blocks=self._min_blocks,
                remedy="Lower max_new_tokens, shorten the prompt, or raise cache_tokens.",
            )
        self.limits = limits
        self.scheduler = Scheduler(limits, 0)
        self._runner: ModelRunner | None = None
        self._needs_reset = False  # after a step that did not end, blocks that count as cached may not be written
        self._arrivals: deque[Sequence] = deque()
        self._longest: list[int] = []  # one batch of the largest `max_cached`, some perhaps of finished sequences
        self._outputs: list[tuple[Sequence, Output]] = []

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence. It must fit the limits, as `InputProcessor.encode` checks."""
        self._arrivals.append(sequence)

    def step(self) -> list[tuple[Sequence, Output]]:
        """Run the model once, and return a chunk for each new token and an error for each sequence that failed.

        If the model fails, so do the sequences that it was running. After a `KeyboardInterrupt` they start again, and
        the next step also returns what this one had sampled.
        """
        try:
            runner = self._prepare_runner()
            if segments := self.scheduler.schedule():
                trees = self._add_drafts(segments)
                logits = _run(runner, list(segments.values()))
                self._sample(runner, segments, trees, logits)
                self.scheduler.free_finished()
        except BaseException as error:
            # The runner stays: the traceback may hold it for long, and a GPU may have no room for a second cache.
            self._needs_reset = True
            if not isinstance(error, Exception):
                raise
            for sequence in self.scheduler.running or self.scheduler.waiting:
                if not sequence.finished:
                    self._fail(sequence, error)
        outputs = self._outputs
        self._outputs = []
        return outputs

    def clear_cache(self) -> None:
        if not self._needs_reset:
            self.scheduler.free_finished()
            self.scheduler.block_manager.evict_all()

    def _prepare_runner(self) -> ModelRunner:
        """Hand new sequences to the scheduler, and return a runner whose cache is large enough for them."""
        if self._runner and not (self._arrivals or self._needs_reset):
            return self._runner
        while self._arrivals:
            # It is appended before it is popped, so that an interrupt cannot lose it.
            self.scheduler.waiting.append(self._arrivals[0])
            self._longest = heapq.nlargest(self.limits.max_batch, [*self._longest, self._arrivals.popleft().max_cached])
        if self._runner and not self._needs_reset and self._wanted_blocks() <= self._runner.num_blocks:
            return self._runner

        # Only now go through the whole queue, to leave out the sequences that have finished.
        queued = dict.fromkeys([*self.scheduler.running, *self.scheduler.waiting])  # an interrupt may leave duplicates
        unfinished = [sequence for sequence in queued if not sequence.finished]
        self._longest = heapq.nlargest(self.limits.max_batch, (sequence.max_cached for sequence in unfinished))
        blocks = self._wanted_blocks()
        if self._runner and self._runner.num_blocks < blocks:
            self._runner = None  # frees the old cache before the new one is allocated
        if self._needs_reset or not self._runner:
            for sequence in queued:
                sequence.blocks = []  # they were the old scheduler's
            self.scheduler = Scheduler(self.limits, self._runner.num_blocks if self._runner else blocks, unfinished)
            self._needs_reset = False
        if not self._runner:
            if self._drafter:
                self._drafter.resize(blocks)
            self._runner = self._model.runner(blocks)
        return self._runner

    def _wanted_blocks(self) -> int:
        """Return a cache size for the longest sequences at once. It doubles, since growing empties the cache."""
        needs = [self.limits.blocks_for(tokens) for tokens in self._longest] or [1]
        if needs[0] > self.limits.usual_blocks:
            return needs[0]
        blocks = max(self._min_blocks, 1)
        while blocks < sum(needs):
            blocks *= 2
        return min(blocks, self.limits.usual_blocks)

    def _add_drafts(self, segments: dict[Sequence, Segment]) -> dict[Sequence, Tree]:
        """Extend the segments that decode with draft tokens, and return those drafts."""
        trees: dict[Sequence, Tree] = {}
        if self._drafter:
            budgets = dict(self.scheduler.draft_budgets(segments, self._draft_tokens))
            proposals = self._drafter.propose(segments, budgets)
            for sequence, budget in budgets.items():
                branches = proposals.get(sequence, [])
                if not self._model.manifest.speculative:
                    branches = branches[:1]  # without a tree mask, a model can verify only one
                trees[sequence] = tree = Tree(sequence.tokens[-1], branches, budget)
                sequence.drafted += len(tree.tokens) - 1
                segments[sequence] = segments[sequence]._replace(
                    tokens=tree.tokens, logits=len(tree.tokens), parents=None if tree.is_chain else tree.parents
                )
        return trees

    def _sample(
        self, runner: ModelRunner, segments: dict[Sequence, Segment], trees: dict[Sequence, Tree], logits: Array
    ) -> None:
        """Sample a token for each segment that has logits, and one more for each of its drafts that is accepted."""
        last_nodes = {}
        first_row = 0
        for sequence, segment in segments.items():
            if segment.logits:
                self._sample_token(sequence, logits[first_row])
            if sequence in trees:
                branch = self._verify_drafts(sequence, trees[sequence], logits[first_row:])
                if moves := compaction_moves(segment, branch, runner.block_size):
                    runner.move_rows(moves)
                self.scheduler.advance(sequence, len(branch) - 1)
                last_nodes[sequence] = branch[-1]
            first_row += segment.logits
        if self._drafter:
            self._drafter.accept(last_nodes)

    def _verify_drafts(self, sequence: Sequence, tree: Tree, logits: Array) -> list[int]:
        """Go on sampling while each new token is one of the drafts, and return the nodes of that branch.

        Every token is sampled from the model's own logits, as it is without drafts. A draft that equals the token only
        means that the next logits are there already. So neither the distribution nor a seed's output can change.
        """
        branch = [0]
        while not sequence.finished and (node := tree.children.get((branch[-1], sequence.tokens[-1]))):
            sequence.accepted += 1
            branch.append(node)
            self._sample_token(sequence, logits[node])
        return branch

    def _sample_token(self, sequence: Sequence, logits: Array) -> None:
        """Give the sequence its next token. An error here fails this sequence alone."""
        try:
            token = sequence.sampler.sample(logits)
            try:
                chunk = sequence.append(token)
                self._outputs.append((sequence, chunk))
                if chunk.finish_reason:
                    sequence.finished = True
            except KeyboardInterrupt:
                # Its tokens, its text and its outputs may no longer agree.
                self._fail(sequence, KvplugError(INTERRUPTED))
                raise
        except NonFiniteLogitsError as error:
            self._fail(sequence, KvplugError(f"{error} {_non_finite_cause(self._model.manifest)}"))
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._outputs.append((sequence, RequestError(sequence.request_index, error)))
        sequence.finished = True


def _run(runner: ModelRunner, segments: list[Segment]) -> Array:
    if not any(segment.logits for segment in segments):
        segments[0] = segments[0]._replace(logits=1)  # a model gives at least one row
    return runner.run(pack_step(segments, runner.block_size))


def _non_finite_cause(manifest: Manifest) -> str:
    """Return the likely cause of NaN or infinite logits in this model, and its remedy."""
    overflow = "The likely cause is an overflow of {}, whose largest value is 65,504."
    if manifest.dtype == "float16":
        return f"{overflow.format('float16')} Export the model with --dtype bfloat16."
    if any(cache.dtype == "float16" for cache in manifest.caches):
        return (
            f"{overflow.format('its float16 cache')} "
            "Export the model with --kv-cache bfloat16, or with --dtype bfloat16 and no --kv-cache."
        )
    return "Its weights may be damaged. Check them with `kvplug compare`."
