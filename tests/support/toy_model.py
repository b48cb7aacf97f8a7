"""A model without rounding: its logits hash every cache row and state that a token sees, so any wrong one shows."""

import zlib
from dataclasses import replace
from functools import reduce

import numpy as np

from kvplug import RequestError
from kvplug.backends.base import Limits
from kvplug.backends.cpu import copy_blocks
from kvplug.backends.states import States
from kvplug.model.folder import Manifest
from kvplug.model.spec import CacheSize, PoolSpec, StateSpec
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


def _next_state(state, row):
    return zlib.crc32(np.int64([state, *row]).tobytes())


class ToyModel:
    """It has a full layer, a window layer and a recurrent one, as asked. With `on_device` it samples as a GPU does."""

    def __init__(self, trees=True, noise=0.0, on_device=False, full=True, window=0, recurrent=False, **limits):
        self.on_device, self.full, self.window, self.recurrent = on_device, full, window, recurrent
        self.limits = Limits(CONTEXT, 1000, 1000, "", block_size=4)._replace(**limits)
        caches = [StateSpec("key", 0, "float32", 1, 3)] if full else []
        caches += [StateSpec("key", 1, "float32", 1, 3, window)] if window else []
        self.manifest = Manifest(
            "toy",
            1,
            1,
            VOCAB_SIZE,
            self.limits.max_context,
            caches,
            [],
            [],
            {},
            optional_inputs=["tree_mask"] if trees else [],
            pools=[PoolSpec("recurrent", 2, (1,))] if recurrent else [],
        )
        self.noise, self.steps, self.moves, self.runners, self.sizes = noise, [], [], [], []

    def runner(self, num_blocks, num_slots=1, num_window_blocks=1):
        self.runners.append(ToyRunner(self, CacheSize(num_blocks, num_slots, num_window_blocks)))
        return self.runners[-1]

    def logits(self, tokens):
        is_long = 0 < self.limits.long_rope_after < len(tokens)
        rows = [(token, position, is_long) for position, token in enumerate(tokens)]
        seen = (rows if self.full else []) + (rows[-self.window :] if self.window else [])
        if self.recurrent:
            seen.append((reduce(_next_state, rows, 0), 0, 0))
        return _logits(seen, self.noise)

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
    def __init__(self, model, size):
        self.model, self.block_size = model, model.limits.block_size
        self.states = States(model.manifest.spec, size, self.block_size, lambda shape, _: np.full(shape, -1))
        model.sizes.append(size)

    @property
    def size(self):
        return self.states.size

    def run(self, step):
        limits = self.model.limits
        step = checked_step(step, self.model.manifest.spec, self.size, self.block_size)
        assert len(step.input_ids) <= limits.max_tokens
        assert len(step.seq_lens) <= limits.max_batch
        assert len(step.logit_rows) <= limits.max_rows
        self.model.steps.append(step)
        owners = np.repeat(np.arange(len(step.seq_lens)), np.diff(step.cu_seqlens_q))
        is_long = (step.seq_lens[owners] > limits.long_rope_after) & bool(limits.long_rope_after)
        rows = np.stack([step.input_ids, step.position_ids, is_long], 1)
        seen = [[] for _ in step.logit_rows]
        for cache in self.model.manifest.caches:
            blocks, table = (
                self.states.buffers[cache.name],
                step.window_block_table if cache.window else step.block_table,
            )
            blocks.reshape(-1, 3)[step.window_slot_mapping if cache.window else step.slot_mapping] = rows
            for own, row in zip(seen, step.logit_rows, strict=True):
                positions = self._positions(step, owners[row], row)[-cache.window :]
                own.extend(blocks[table[owners[row], positions // self.block_size], positions % self.block_size, 0])
        if self.model.recurrent:
            states = self._recur(step, rows)
            for own, row in zip(seen, step.logit_rows, strict=True):
                own.append((states[row], 0, 0))
        return np.stack([_logits(own, self.model.noise) for own in seen])

    def sample(self, step, rows):
        logits = self.run(step)
        if not self.model.on_device:
            return logits
        return [own if row.needs_logits else reference_sample(own, row) for own, row in zip(logits, rows, strict=True)]

    def move_rows(self, moves):
        for cache in self.model.manifest.caches:
            self.model.moves += moves[cache.counted_by]
            rows = self.states.buffers[cache.name].reshape(-1, 3)
            for source, target in moves[cache.counted_by]:
                rows[target] = rows[source]

    def resize(self, size, moves):
        self.states.resize(size, moves, copy_blocks)
        self.model.sizes.append(size)

    def _recur(self, step, rows):
        pool, states = self.states.buffers["recurrent_state.2"], []
        for slot, first, end in zip(step.initial_state_slots, step.cu_seqlens_q, step.cu_seqlens_q[1:], strict=False):
            state = pool[slot, 0] if slot >= 0 else 0
            for token in range(first, end):
                states.append(state := _next_state(state, rows[token]))
                if step.state_slot_mapping[token] >= 0:
                    pool[step.state_slot_mapping[token]] = state
        return states

    def _positions(self, step, sequence, row):
        first, end = step.cu_seqlens_q[sequence : sequence + 2]
        before, own = step.seq_lens[sequence] - (end - first), range(row - first + 1)
        if step.tree_mask is not None and end - first <= 32:
            own = [index for index in own if int(step.tree_mask[row, 0]) >> index & 1]
        return np.array([*range(before), *(before + index for index in own)])


class BlindModel(ToyModel):
    """Checks its steps and computes nothing, for long sequences and large states. It is its own runner."""

    def runner(self, *size):
        self.block_size = self.limits.block_size
        self.resize(CacheSize(*size), {})
        return self

    def resize(self, size, moves):
        self.size = size
        self.sizes.append(size)

    def sample(self, step, rows):
        self.steps.append(checked_step(step, self.manifest.spec, self.size, self.block_size))
        return np.zeros((len(step.logit_rows), VOCAB_SIZE), np.float32)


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
