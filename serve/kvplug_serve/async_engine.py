"""Running requests on one engine, from an event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from kvplug.errors import CacheTooSmallError, KvplugError, RequestError
from kvplug.runtime.engine import Engine, Output
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.results import Chunk
from kvplug.runtime.sequence import Sequence
from kvplug_serve.protocol import ApiError, ChunkStream, CompletionRequest


class AsyncEngine:
    """Steps an engine while it has work, and routes each output to its request's queue.

    Steps and tokenizing run in threads. Everything else runs on the event loop, and so needs no lock.
    """

    def __init__(self, engine: Engine, inputs: InputProcessor, default_max_tokens: int) -> None:
        self._engine = engine
        self._inputs = inputs
        self._default_max_tokens = default_max_tokens
        self._queues: dict[Sequence, asyncio.Queue[Output]] = {}  # of the unfinished sequences
        self._step_task: asyncio.Task[None] | None = None
        self._step_thread = ThreadPoolExecutor(1)  # its own, so that a step never waits for a tokenizer

    async def generate(self, request: CompletionRequest) -> ChunkStream:
        """Run a request, as `Backend.generate` describes. Each list holds all the chunks that came since the last."""
        sequences = await asyncio.to_thread(self._make_sequences, request)
        queue: asyncio.Queue[Output] = asyncio.Queue()
        try:
            for sequence in sequences:
                self._queues[sequence] = queue
                self._engine.add(sequence)
            if self._step_task is None or self._step_task.done():
                self._step_task = asyncio.create_task(self._step_until_idle())
            yield []
            unfinished = len(sequences)
            while unfinished:
                chunks: list[Chunk] = []
                while not chunks or not queue.empty():
                    output = await queue.get()
                    if isinstance(output, RequestError):
                        raise ApiError(500, str(output))
                    chunks.append(output)
                unfinished -= sum(chunk.finish_reason is not None for chunk in chunks)
                yield chunks
        finally:
            for sequence in sequences:
                sequence.finished = True
                self._queues.pop(sequence, None)

    def _make_sequences(self, request: CompletionRequest) -> list[Sequence]:
        try:
            params = self._inputs.read_options({"max_new_tokens": self._default_max_tokens, **request.options})
            return [
                sequence
                for index, prompt in enumerate(request.prompts)
                for sequence in self._inputs.make_sequences(self._inputs.encode(prompt, params), params, index)
            ]
        except CacheTooSmallError as error:
            remedy = "Lower max_tokens, shorten the prompt, or give the server a larger cache."
            raise ApiError(400, f"{error.name} {error.problem} {remedy}") from None
        except KvplugError as error:
            raise ApiError(400, str(error)) from None

    async def _step_until_idle(self) -> None:
        while self._queues:
            outputs = await asyncio.get_running_loop().run_in_executor(self._step_thread, self._engine.step)
            for sequence, output in outputs:
                if queue := self._queues.get(sequence):
                    queue.put_nowait(output)
                if isinstance(output, RequestError) or output.finish_reason:
                    self._queues.pop(sequence, None)
