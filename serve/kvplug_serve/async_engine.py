"""Running requests on one engine, from an event loop."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

from kvplug.errors import InputError, RequestError
from kvplug.runtime.engine import Engine, Output
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.results import EngineStats
from kvplug.runtime.sequence import Sequence
from kvplug_serve.preparation import Choice, Preparer, refusal
from kvplug_serve.protocol import LARGE_BODY_BYTES, ApiError, CompletionRequest, Delta, DeltaStream

GRAMMAR_THREADS = 4  # a bad grammar can take seconds to be refused


class _Running:
    """A request in the engine, with the deltas that its client has not taken yet. Each choice has at most one."""

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        self.unfinished = len(choices)
        self.deltas: dict[int, Delta] = {}
        self.error: Exception | None = None
        self.changed = asyncio.Event()

    def add(self, choice: Choice, output: Output) -> None:
        self.changed.set()
        if isinstance(output, RequestError):
            self.error = output
            return
        self.unfinished -= output.finish_reason is not None
        try:
            choice.read(output, self.deltas.setdefault(choice.index, Delta(choice.index)))
        except Exception as error:  # it must not keep the other requests of this step from their outputs
            self.error = error


class AsyncEngine:
    """Steps an engine in a thread while it has work, and hands each output to its request on the event loop."""

    def __init__(self, engine: Engine, inputs: InputProcessor, default_max_tokens: int) -> None:
        self._engine = engine
        self._preparer = Preparer(inputs, default_max_tokens)
        self._owners: dict[Sequence, tuple[_Running, Choice]] = {}
        self._unstarted: set[_Running] = set()
        self._step_thread = ThreadPoolExecutor(1)
        self._stepping: Future[None] | None = None
        # Few threads bound the memory of tokenizing. Each kind of request has its own, so none waits for a heavier one.
        self._lanes = {
            (is_large, has_grammar): ThreadPoolExecutor(GRAMMAR_THREADS if has_grammar else 1)
            for is_large in (False, True)
            for has_grammar in (False, True)
        }

    def stats(self) -> EngineStats:
        return self._engine.stats()

    async def generate(self, request: CompletionRequest) -> DeltaStream:
        """Run a request, as `Backend.generate` describes. Each list holds all that came since the last."""
        lane = self._lanes[request.body_bytes > LARGE_BODY_BYTES, request.has_grammar]
        running = _Running(await asyncio.wrap_future(lane.submit(self._preparer.choices, request)))
        try:
            self._start(running)
            await running.changed.wait()
            yield []
            while running.unfinished or running.deltas or running.error:
                await running.changed.wait()
                running.changed.clear()
                if running.error:
                    raise _failure(running.error, request)
                if running.deltas:
                    deltas = list(running.deltas.values())
                    running.deltas.clear()
                    yield deltas
        finally:
            self._unstarted.discard(running)
            for choice in running.choices:
                choice.sequence.finished = True
                self._owners.pop(choice.sequence, None)

    def _start(self, running: _Running) -> None:
        self._unstarted.add(running)
        for choice in running.choices:
            self._owners[choice.sequence] = running, choice
            self._engine.add(choice.sequence)
        # A run that has begun may be about to end, so another is queued behind it.
        if not self._stepping or self._stepping.running() or self._stepping.done():
            self._stepping = self._step_thread.submit(self._step_until_idle, asyncio.get_running_loop())

    def _step_until_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        """Step without waiting for the event loop, which writes one step's events while the model runs the next."""
        while True:
            outputs = self._engine.step()
            if outputs or self._unstarted:
                loop.call_soon_threadsafe(self._deliver, outputs)
            if not outputs and all(sequence.finished for sequence in list(self._owners)):
                return

    def _deliver(self, outputs: list[tuple[Sequence, Output]]) -> None:
        for sequence, output in outputs:
            if owner := self._owners.get(sequence):
                running, choice = owner
                running.add(choice, output)
        for running in [each for each in self._unstarted if any(choice.sequence.started for choice in each.choices)]:
            self._unstarted.remove(running)
            running.changed.set()


def _failure(error: Exception, request: CompletionRequest) -> Exception:
    if not isinstance(error, RequestError):
        return error
    return refusal(error.__cause__, request) if isinstance(error.__cause__, InputError) else ApiError(500, str(error))
