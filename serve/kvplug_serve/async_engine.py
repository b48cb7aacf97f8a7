"""Running jobs in one continuous batch, from an event loop."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import kvplug
from kvplug_serve.jobs import ApiError, Job, Piece, Pieces, Prompt

logger = logging.getLogger(__name__)


class _Address(NamedTuple):
    inbox: "asyncio.Queue[Piece | ApiError]"
    first_choice: int

    def deliver(self, event: "kvplug.Chunk | ApiError") -> None:
        self.inbox.put_nowait(event if isinstance(event, ApiError) else self._piece(event))

    def _piece(self, chunk: "kvplug.Chunk") -> Piece:
        piece = Piece(self.first_choice + chunk.sample, chunk.text, chunk.finish_reason)
        if stats := chunk.stats:
            piece = piece._replace(new_tokens=stats.new_tokens)
            if chunk.sample == 0:
                piece = piece._replace(prompt_tokens=stats.prompt_tokens, cached_tokens=stats.cached_tokens)
        return piece


class Engine:
    """Steps and tokenizing run in threads. All else is the loop's, and so needs no lock."""

    def __init__(self, llm: "kvplug.LLM", longest_answer: int) -> None:
        self._batch, self._longest_answer = llm.batch(), longest_answer
        self._stepper = ThreadPoolExecutor(1)
        self._pump: asyncio.Task[None] | None = None
        self._addresses: dict[int, _Address] = {}
        # A step can give a request's first tokens before the thread that added it has told us its index.
        self._adding = 0
        self._early: dict[int, list[kvplug.Chunk | ApiError]] = {}

    async def answer(self, job: Job) -> Pieces:
        """As `Backend.answer`. Each list holds all that came since the last, so a slow reader gets fewer."""
        inbox: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        additions: list[asyncio.Task[int]] = []
        try:
            for number, prompt in enumerate(job.prompts):
                additions.append(asyncio.create_task(self._add(prompt, job, _Address(inbox, number * job.samples))))
                # A thread cannot be interrupted: what it adds for a client that has left is withdrawn afterwards.
                await asyncio.shield(additions[-1])
            yield []
            unfinished = len(job.prompts) * job.samples
            while unfinished:
                pieces = []
                for event in [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]:
                    if isinstance(event, ApiError):
                        raise event
                    pieces.append(event)
                unfinished -= sum(piece.finish_reason is not None for piece in pieces)
                yield pieces
        finally:
            for addition in additions:
                addition.add_done_callback(self._withdraw)

    async def _add(self, prompt: Prompt, job: Job, address: _Address) -> int:
        options: Any = {"max_new_tokens": self._longest_answer, "samples": job.samples, **job.options}
        self._adding += 1
        try:
            index = await asyncio.to_thread(self._batch.add, prompt, **options)
            self._addresses[index] = address
            for event in self._early.pop(index, []):
                address.deliver(event)
        except kvplug.KvplugError as error:
            raise ApiError(400, str(error).replace("max_new_tokens", "max_tokens")) from None
        finally:
            self._adding -= 1
            if not self._adding:
                self._early.clear()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._step_until_idle())
        return index

    def _withdraw(self, addition: "asyncio.Task[int]") -> None:
        if not addition.cancelled() and addition.exception() is None:
            del self._addresses[addition.result()]
            self._batch.cancel(addition.result())

    async def _step_until_idle(self) -> None:
        while len(self._batch):
            try:
                for chunk in await asyncio.get_running_loop().run_in_executor(self._stepper, self._batch.step):
                    self._deliver(chunk.index, chunk)
            except kvplug.RequestError as error:
                self._deliver(error.index, ApiError(500, str(error)))
            except Exception as error:
                logger.exception("A step failed.")
                for index in self._addresses:
                    self._batch.cancel(index)
                    self._deliver(index, ApiError(500, f"The model failed: {error}"))

    def _deliver(self, index: int, event: "kvplug.Chunk | ApiError") -> None:
        if address := self._addresses.get(index):
            address.deliver(event)
        elif self._adding:
            self._early.setdefault(index, []).append(event)
