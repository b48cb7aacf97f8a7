"""`kvplug.Batch`: requests that come and go while the caller steps the model."""

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from itertools import count
from typing import Unpack

from kvplug.errors import InputError, RequestError
from kvplug.runtime.engine import Output
from kvplug.runtime.inputs import InputProcessor, Prompt
from kvplug.runtime.results import Chunk
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.shared_engine import SharedEngine

OpenRequests = dict[int, dict[int, Sequence]]  # by request and sample, until the caller has the last chunk


class Batch:
    """One caller's requests, as `LLM.batch()` makes it. Dropping it cancels them.

    One thread calls `step`. Any thread may `add` and `cancel` meanwhile, without waiting for the step.
    """

    def __init__(self, shared: SharedEngine, inputs: InputProcessor) -> None:
        self._shared = shared
        self._inputs = inputs
        self._indexes = count()
        self._open: OpenRequests = {}
        self._outputs: deque[Output] = deque()  # other batches' steps fill it too
        weakref.finalize(self, _cancel_all, shared, self._open).atexit = False

    def __len__(self) -> int:
        """Return the number of requests that are neither cancelled nor finished."""
        return len(self._open)

    def add(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        """Queue a request, and return its index, which counts from 0. The options are those of `LLM.stream`."""
        params = self._inputs.read_options(options)
        if isinstance(prompt, str) and not prompt:  # a template or a start token would hide it
            raise InputError("prompt", "is empty.")
        return self._submit(self._inputs.encode(prompt, params), params)

    def step(self) -> list[Chunk]:
        """Run the model once, and return the new chunks: none within a long prompt, and several with drafts.

        A request that failed raises `RequestError`, once. The others go on at the next call.
        """
        self._shared.in_turn(self._shared.step, unless=lambda: self._outputs or not self._open)
        chunks: list[Chunk] = []
        # An error waits for the next call if raising it would lose chunks.
        while self._outputs and not (chunks and isinstance(self._outputs[0], RequestError)):
            output = self._outputs.popleft()
            if (sequences := self._open.get(output.index)) is None:
                continue
            if isinstance(output, RequestError):
                self.cancel(output.index)
                raise output
            chunks.append(output)
            if output.finish_reason:
                self._shared.remove(sequences.pop(output.sample))
                if not sequences:
                    self._open.pop(output.index, None)
        return chunks

    def cancel(self, index: int) -> None:
        """Stop a request, so that no more of its chunks come. It is harmless if the request has ended."""
        self._shared.remove(*self._open.pop(index, {}).values())

    def _stream(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[Chunk]:
        """Run encoded prompts to their end, for `LLM.stream`."""
        repeats = Counter[tuple[int, ...]]()
        try:
            for prompt in prompts:
                self._submit(prompt, params, repeats[tuple(prompt)])
                repeats[tuple(prompt)] += params.samples
            while self:
                yield from self.step()
        finally:
            _cancel_all(self._shared, self._open)

    def _submit(self, prompt: list[int], params: SamplingParams, repeats: int = 0) -> int:
        index = next(self._indexes)
        sequences = self._inputs.make_sequences(prompt, params, index, repeats)
        self._open[index] = dict(enumerate(sequences))
        self._shared.add(sequences, self._outputs)
        return index


def _cancel_all(shared: SharedEngine, requests: OpenRequests) -> None:
    while requests:
        shared.remove(*requests.popitem()[1].values())
