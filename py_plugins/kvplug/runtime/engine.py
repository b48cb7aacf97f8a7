"""The engine's step: schedule, run the model, sample, and return the outputs."""

import warnings
from collections import abc, deque
from numbers import Integral

from kvplug.backends.base import Model, ModelRunner
from kvplug.errors import KvplugError, NonFiniteLogitsError, RequestError, check_number
from kvplug.model.folder import Manifest
from kvplug.model.sampling import RowResult, RowSettings, Sample, StepResults
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.results import Chunk, EngineStats
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Drafter, Tree, compaction_moves

MIN_CACHE_BYTES = 1 << 30  # room for prefixes, however little the requests need
INTERRUPTED = "It was interrupted in the middle of a token."

Output = Chunk | RequestError


class Engine:
    """Runs sequences in a continuous batch. Any thread may call `add` and `stats`, and one at a time the rest."""

    def __init__(
        self, model: Model, cache_tokens: int | None = None, drafter: Drafter | None = None, draft_tokens: int = 0
    ) -> None:
        self._model = model
        self._drafter = drafter
        self._draft_tokens = draft_tokens
        # The limits are read once, because the cache itself will lower the free memory that they come from.
        limits = drafter.shared_limits(model.limits) if drafter else model.limits
        min_blocks = MIN_CACHE_BYTES // (model.manifest.spec.bytes_per_token * limits.block_size)
        all_contexts = limits.max_batch * limits.blocks_for(limits.max_context)
        self._min_blocks = max(min(min_blocks, all_contexts, limits.usual_blocks), 1)
        if cache_tokens is not None:
            check_number("cache_tokens", cache_tokens, Integral, 1, limits.max_blocks * limits.block_size)
            self._min_blocks = limits.blocks_for(int(cache_tokens))
            limits = limits._replace(
                max_blocks=self._min_blocks,
                usual_blocks=self._min_blocks,
                remedy="Lower max_new_tokens, shorten the prompt, or raise cache_tokens.",
            )
        self.limits = limits
        self.scheduler = Scheduler(limits, self._min_blocks)
        self._runner: ModelRunner | None = None
        self._needs_reset = False  # after a step that did not end, blocks that count as cached may not be written
        self._arrivals: deque[Sequence] = deque()
        self._steps = 0
        self._new_tokens = 0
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
            segments, runner = self._schedule()
            if segments:
                self._steps += 1
                trees = self._add_drafts(segments)
                results = _run(runner, segments, trees)
                self._sample(runner, segments, trees, results)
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

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        block_size = self.limits.block_size
        running = {sequence for sequence in list(scheduler.running) if not sequence.finished}
        waiting = {sequence for sequence in [*self._arrivals, *scheduler.waiting] if not sequence.finished}
        return EngineStats(
            waiting=len(waiting - running),
            running=len(running),
            used_tokens=len(set().union(*(sequence.blocks for sequence in running))) * block_size,
            cache_tokens=scheduler.block_manager.num_blocks * block_size,
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            new_tokens=self._new_tokens,
            preemptions=scheduler.preemptions,
        )

    def _schedule(self) -> tuple[dict[Sequence, Segment], ModelRunner]:
        """Return the next step's segments, and a runner whose cache has all the scheduler's blocks."""
        scheduler = self.scheduler
        while self._arrivals:
            # It is appended before it is popped, so that an interrupt cannot lose it.
            scheduler.waiting.append(self._arrivals[0])
            self._arrivals.popleft()
        if self._needs_reset:
            scheduler.reset(self._runner.num_blocks if self._runner else self._min_blocks)
            self._needs_reset = False
        segments = scheduler.schedule()
        if self._runner and self._runner.num_blocks < scheduler.block_manager.num_blocks and not self._grow():
            scheduler.reset(scheduler.block_manager.num_blocks)
            segments = scheduler.schedule()
        return segments, self._runner or self._new_runner()

    def _grow(self) -> bool:
        """Move the cache into a larger one. Return False, with no cache left, if there is no room for both."""
        try:
            self._new_runner()
        except KvplugError:
            warnings.warn(
                "There is no room for a larger cache beside the old one, so running requests are computed again. "
                "To avoid that, set cache_tokens (--cache-tokens).",
                stacklevel=1,
            )
            return False
        return True

    def _new_runner(self) -> ModelRunner:
        """Allocate a cache of the scheduler's size, which takes over what the old one holds."""
        num_blocks = self.scheduler.block_manager.num_blocks
        smaller = self._runner
        self._runner = None
        if self._drafter:
            self._drafter.resize(num_blocks, keep=smaller is not None)
        runner = self._model.runner(num_blocks)
        if smaller:
            runner.take_blocks(smaller)
        self._runner = runner
        return runner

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
        self, runner: ModelRunner, segments: dict[Sequence, Segment], trees: dict[Sequence, Tree], results: StepResults
    ) -> None:
        """Sample a token for each segment that ends its sequence, and one more for each accepted draft."""
        last_nodes = {}
        first_row = 0
        for sequence, segment in segments.items():
            end_row = first_row + segment.logits
            if sequence in trees:
                self._sample_token(sequence, results[first_row])
                branch = self._verify_drafts(sequence, trees[sequence], results[first_row:end_row])
                if moves := compaction_moves(segment, branch, runner.block_size):
                    runner.move_rows(moves)
                self.scheduler.accept_drafts(sequence, len(branch) - 1)
                last_nodes[sequence] = branch[-1]
            elif segment.logits:
                if sequence.prompt_logprobs:
                    self._score_prompt(sequence, results[first_row:end_row])
                if sequence.num_cached == len(sequence.tokens) and not sequence.finished:
                    self._sample_token(sequence, results[end_row - 1])
            first_row = end_row
        if self._drafter:
            self._drafter.accept(last_nodes)

    def _verify_drafts(self, sequence: Sequence, tree: Tree, results: StepResults) -> list[int]:
        """Go on sampling while each new token is one of the drafts, and return the nodes of that branch.

        Every token is sampled from the model's own logits, as it is without drafts. A draft that equals the token only
        means that the next logits are there already. So neither the distribution nor a seed's output can change.
        """
        branch = [0]
        while not sequence.finished and (node := tree.children.get((branch[-1], sequence.tokens[-1]))):
            sequence.accepted += 1
            branch.append(node)
            self._sample_token(sequence, results[node])
        return branch

    def _score_prompt(self, sequence: Sequence, results: StepResults) -> None:
        """Take the prompt's logprobs from the rows of a segment. An error here fails this sequence alone."""
        try:
            for position, result in enumerate(results, sequence.num_cached - len(results)):
                if position < sequence.num_prompt_tokens - 1 and not isinstance(result, Sample):
                    sequence.score_prompt(position, result)
        except Exception as error:
            self._fail(sequence, error)

    def _sample_token(self, sequence: Sequence, result: RowResult) -> None:
        """Give the sequence its next token. An error here fails this sequence alone."""
        try:
            token = sequence.sampler.token_from(result) if sequence.sampler.params.max_new_tokens else None
            try:
                chunk = sequence.empty_chunk() if token is None else sequence.append(token, result)
                self._outputs.append((sequence, chunk))
                self._new_tokens += token is not None
                if chunk.finish_reason:
                    sequence.finished = True
            except KeyboardInterrupt:
                # Its tokens, its text and its outputs may no longer agree.
                self._fail(sequence, KvplugError(INTERRUPTED))
                raise
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if isinstance(error, NonFiniteLogitsError):
            error = KvplugError(f"{error} {_non_finite_cause(self._model.manifest)}")
        self._outputs.append((sequence, RequestError(sequence.request_index, error)))
        sequence.finished = True


def _run(runner: ModelRunner, segments: dict[Sequence, Segment], trees: dict[Sequence, Tree]) -> StepResults:
    packed = list(segments.values())
    rows: abc.Iterable[RowSettings] = _row_settings(segments, trees)
    if not any(segment.logits for segment in packed):
        packed[0] = packed[0]._replace(logits=1)  # a model gives at least one row
        rows = [RowSettings()]
    return runner.sample(pack_step(packed, runner.block_size), rows)


def _row_settings(segments: dict[Sequence, Segment], trees: dict[Sequence, Tree]) -> abc.Iterator[RowSettings]:
    """Yield the settings of each row of logits. A draft's row has the position that it would have without drafts."""
    for sequence, segment in segments.items():
        length = len(sequence.tokens)
        if sequence in trees:
            yield from (sequence.sampler.settings(length + depth) for depth in trees[sequence].depths)
            continue
        for position in range(sequence.num_cached - segment.logits + 1, sequence.num_cached + 1):
            yield sequence.sampler.settings(length) if position == length else RowSettings(needs_logits=True)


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
