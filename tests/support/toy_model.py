"""A model without rounding: its logits are a hash of every cache row that a token sees, so any wrong row shows."""

import zlib
from dataclasses import replace

import numpy as np

from kvplug import RequestError
from kvplug.backends.base import Limits
from kvplug.model.folder import Manifest
from kvplug.model.spec import StateSpec
from kvplug.model.step import checked_step
from kvplug.runtime.batch import Batch
from kvplug.runtime.engine import Engine
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.sampling.processors import processors_for
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.shared_engine import SharedEngine
from kvplug.runtime.speculative.drafts import Drafter
from support.sampling import reference_sample

VOCAB_SIZE, CONTEXT = 3, 64


def _logits(rows, noise):
    generator = np.random.default_rng(zlib.crc32(np.int64(rows).tobytes()))
    return np.float32(3 * generator.normal(size=VOCAB_SIZE) + noise * generator.normal(size=VOCAB_SIZE))


class ToyModel:
    """With `on_device`, its runners sample as a GPU's do."""

    def __init__(self, trees=True, noise=0.0, on_device=False, **limits):
        self.on_device = on_device
        self.limits = Limits(CONTEXT, 1000, 1000, "", block_size=4)._replace(**limits)
        cache = StateSpec("key", 0, "float32", 1, 3)
        self.manifest = Manifest(
            "toy",
            1,
            1,
            VOCAB_SIZE,
            self.limits.max_context,
            [cache],
            [],
            [],
            {},
            optional_inputs=["tree_mask"] if trees else [],
        )
        self.noise, self.steps, self.moves, self.runners = noise, [], [], []

    def runner(self, num_blocks):
        self.runners.append(ToyRunner(self, num_blocks))
        return self.runners[-1]

    def logits(self, tokens):
        is_long = 0 < self.limits.long_rope_after < len(tokens)
        return _logits([(token, position, is_long) for position, token in enumerate(tokens)], self.noise)

    def logprobs(self, tokens):
        """Of each token but the first."""
        rows = [self.logits(tokens[:at]) for at in range(1, len(tokens))]
        return [row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens[1:], strict=True)]

    def alone(self, prompt, count, frequency_penalty=0):
        """Greedy tokens, with no cache at all."""
        tokens = list(prompt)
        for _ in range(count):
            counts = np.bincount(tokens[len(prompt) :], minlength=VOCAB_SIZE)
            tokens.append(int((self.logits(tokens) - np.float32(frequency_penalty * counts)).argmax()))
        return tokens[len(prompt) :]


class ToyRunner:
    def __init__(self, model, num_blocks):
        self.model, self.num_blocks, self.block_size = model, num_blocks, model.limits.block_size
        self.cache = np.full((num_blocks, self.block_size, 3), -1)

    def run(self, step):
        limits = self.model.limits
        step = checked_step(step, self.model.manifest.spec, self.num_blocks, self.block_size)
        assert len(step.input_ids) <= limits.max_tokens
        assert len(step.seq_lens) <= limits.max_batch
        assert len(step.logit_rows) <= limits.max_rows
        self.model.steps.append(step)
        owners = np.repeat(np.arange(len(step.seq_lens)), np.diff(step.cu_seqlens_q))
        is_long = (step.seq_lens[owners] > limits.long_rope_after) & bool(limits.long_rope_after)
        self.cache.reshape(-1, 3)[step.slot_mapping] = np.stack([step.input_ids, step.position_ids, is_long], 1)
        return np.stack([_logits(self._seen(step, owners[row], row), self.model.noise) for row in step.logit_rows])

    def sample(self, step, rows):
        logits = self.run(step)
        if not self.model.on_device:
            return logits
        return [own if row.needs_logits else reference_sample(own, row) for own, row in zip(logits, rows, strict=True)]

    def move_rows(self, moves):
        self.model.moves += moves
        rows = self.cache.reshape(-1, 3)
        for source, target in moves:
            rows[target] = rows[source]

    def take_blocks(self, smaller):
        self.cache[: smaller.num_blocks] = smaller.cache
        del smaller.cache

    def _seen(self, step, sequence, row):
        first, end = step.cu_seqlens_q[sequence : sequence + 2]
        before, own = step.seq_lens[sequence] - (end - first), range(row - first + 1)
        if step.tree_mask is not None and end - first <= 32:
            own = [index for index in own if int(step.tree_mask[row, 0]) >> index & 1]
        positions = np.array([*range(before), *(before + index for index in own)])
        return self.cache[step.block_table[sequence, positions // self.block_size], positions % self.block_size]


class Greedy(Sequence):
    """A sequence of `count` greedy tokens, unless it stops after fewer. `run_step` records its error."""

    def __init__(self, prompt, count, stop_after=None, params=None, **fields):
        params = params or SamplingParams()
        sampler = Sampler(params, prompt, processors=processors_for(params, prompt))
        super().__init__(list(prompt), len(prompt), len(prompt) + count - 1, sampler, **fields)
        self.prompt = list(prompt)
        self.count = stop_after or count
        self.error = None

    @property
    def answer(self):
        return self.tokens[len(self.prompt) :]

    def append(self, token, result):
        assert len(self.answer) < self.count
        chunk = super().append(token, result)
        return replace(chunk, finish_reason="stop") if len(self.answer) == self.count else chunk


class Oracle(Drafter):
    """Knows the answer, and offers it behind a wrong branch, so that it has to move."""

    def __init__(self, answer):
        self.answer = answer

    def propose(self, step, budgets):
        right = {sequence: self.answer(sequence.tokens, budget) for sequence, budget in budgets.items()}
        return {sequence: [[int(not tokens[0])], tokens] for sequence, tokens in right.items()}


def batch_of(model, folder, tokenizer=None, **engine_options):
    engine = Engine(model, **engine_options)
    return Batch(SharedEngine(engine), InputProcessor(folder, model.manifest, engine.limits, tokenizer))


def run_step(engine):
    for sequence, output in engine.step():
        if isinstance(output, RequestError):
            sequence.error = output.__cause__


def run_to_the_end(engine, *sequences):
    for sequence in sequences:
        engine.add(sequence)
    for _ in range(10_000):
        if all(sequence.finished for sequence in sequences):
            return sequences
        run_step(engine)
    raise AssertionError("the sequences do not finish")
