"""The engine's step: schedule, run the model, sample, and return the outputs."""

from collections import abc, deque

from kvplug.backends.base import Model, ModelRunner
from kvplug.errors import KvplugError, NonFiniteLogitsError, RequestError
from kvplug.model.folder import Manifest
from kvplug.model.sampling import RowResult, RowSettings, Sample, StepResults
from kvplug.model.step import Segment, pack_step
from kvplug.runtime.cache.sizing import SNAPSHOT_MIB, plan_cache
from kvplug.runtime.results import Chunk, EngineStats
from kvplug.runtime.runners import Runners
from kvplug.runtime.scheduler import Scheduler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Drafter, Tree, compaction_moves, with_drafts

INTERRUPTED = "It was interrupted in the middle of a token."

Output = Chunk | RequestError


class Engine:
    """Runs sequences in a continuous batch. Any thread may call `add` and `stats`, and one at a time the rest."""

    def __init__(
        self,
        model: Model,
        cache_tokens: int | None = None,
        drafter: Drafter | None = None,
        draft_tokens: int = 0,
        snapshot_mib: int = SNAPSHOT_MIB,
    ) -> None:
        self._model = model
        self._drafter = drafter
        self._draft_tokens = draft_tokens
        # The limits are read once, because the cache itself will lower the free memory that they come from.
        limits = drafter.shared_limits(model.limits) if drafter else model.limits
        specs = [model.manifest.spec, *(drafter.specs if drafter else ())]
        self._plan = plan_cache(specs, limits, cache_tokens, snapshot_mib, draft_tokens if drafter else 0)
        self.limits = self._plan.limits._replace(max_blocks=self._plan.longest_blocks)  # for one sequence
        self.scheduler = Scheduler(self._plan)
        self._runners = Runners(model, drafter)
        # Without a tree mask, or with a recurrent state in either model, only one branch can be verified.
        self._takes_trees = model.manifest.speculative and not self._plan.max_slots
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
            segments, budgets, runner = self._schedule()
            if segments:
                self._steps += 1
                trees = self._add_drafts(segments, budgets)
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
            self.scheduler.cache.evict_all()

    def stats(self) -> EngineStats:
        scheduler = self.scheduler
        running = {sequence for sequence in list(scheduler.running) if not sequence.finished}
        waiting = {sequence for sequence in [*self._arrivals, *scheduler.waiting] if not sequence.finished}
        used_tokens, cache_tokens = scheduler.cache.usage(running)
        return EngineStats(
            waiting=len(waiting - running),
            running=len(running),
            used_tokens=used_tokens,
            cache_tokens=cache_tokens,
            steps=self._steps,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            new_tokens=self._new_tokens,
            preemptions=scheduler.preemptions,
        )

    def _schedule(self) -> tuple[dict[Sequence, Segment], dict[Sequence, int], ModelRunner]:
        """Return the next step's segments, their room for drafts, and a runner that has all that they use."""
        scheduler = self.scheduler
        while self._arrivals:
            # It is appended before it is popped, so that an interrupt cannot lose it.
            scheduler.waiting.append(self._arrivals[0])
            self._arrivals.popleft()
        if self._needs_reset:
            scheduler.reset(self._runners.current.size if self._runners.current else self._plan.first_size)
            self._needs_reset = False
        while True:
            segments = scheduler.schedule()
            budgets = dict(scheduler.draft_budgets(segments, self._draft_tokens)) if self._drafter else {}
            if runner := self._runners.follow(scheduler.cache):
                return segments, budgets, runner
            scheduler.reset(scheduler.cache.size)

    def _add_drafts(self, segments: dict[Sequence, Segment], budgets: dict[Sequence, int]) -> dict[Sequence, Tree]:
        """Extend the segments that decode with draft tokens, and return those drafts."""
        trees: dict[Sequence, Tree] = {}
        if self._drafter:
            proposals = self._drafter.propose(segments, budgets)
            for sequence, budget in budgets.items():
                branches = proposals.get(sequence, [])
                trees[sequence] = tree = Tree(
                    sequence.tokens[-1], branches if self._takes_trees else branches[:1], budget
                )
                sequence.drafted += len(tree.tokens) - 1
                segments[sequence] = with_drafts(segments[sequence], tree.tokens, sequence.draft_slots)._replace(
                    parents=None if tree.is_chain else tree.parents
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
                if branch[-1] >= len(branch):
                    runner.move_rows(compaction_moves(segment, branch, runner.block_size))
                self.scheduler.cache.accept_drafts(sequence, len(branch) - 1)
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
