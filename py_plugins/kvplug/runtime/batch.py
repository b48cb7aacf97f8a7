"""`kvplug.Batch`: requests that come and go while the caller steps the model."""

import weakref
from collections import deque
from collections.abc import Iterator
from itertools import count, groupby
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

    def add(self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Options]) -> int:
        """Queue a request, and return its index, which counts from 0. The options are as for `LLM.stream`."""
        params = self._inputs.read_options(options, params)
        if isinstance(prompt, str) and not prompt:  # a template or a start token would hide it
            raise InputError("prompt", "is empty.")
        sequences = self._inputs.make_sequences([self._inputs.encode(prompt, params)], params)
        index = next(self._indexes)  # only now, so that a refused request takes none
        for sequence in sequences:
            sequence.request_index = index
        self._submit(sequences)
        return index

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

    def _stream(self, sequences: list[Sequence]) -> Iterator[Chunk]:
        """Run sequences to their end, for `LLM.stream`."""
        try:
            self._submit(sequences)
            sequences.clear()  # so that each is freed when it ends
            while self:
                yield from self.step()
        finally:
            _cancel_all(self._shared, self._open)

    def _submit(self, sequences: list[Sequence]) -> None:
        for index, samples in groupby(sequences, lambda sequence: sequence.request_index):
            self._open[index] = dict(enumerate(samples))
        self._shared.add(sequences, self._outputs)


def _cancel_all(shared: SharedEngine, requests: OpenRequests) -> None:
    while requests:
        shared.remove(*requests.popitem()[1].values())
