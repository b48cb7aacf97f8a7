"""Sharing one engine among threads and batches."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from threading import Condition

from kvplug.errors import KvplugError, RequestError
from kvplug.runtime.engine import INTERRUPTED, Engine, Output
from kvplug.runtime.sequence import Sequence


class SharedEngine:
    """Lets callers take turns to step an engine, and routes each output to the queue that its sequence came with.

    It has no thread of its own. One caller's step also advances the sequences of all the others.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._queues: dict[Sequence, deque[Output]] = {}
        self._tickets: deque[object] = deque()  # the first one has the turn
        self._turn_ended = Condition()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, in which the turn may belong to a thread that is gone."""
        return self._pid != os.getpid()

    def add(self, sequences: Iterable[Sequence], queue: deque[Output]) -> None:
        for sequence in sequences:
            self._queues[sequence] = queue
            self.engine.add(sequence)

    def remove(self, *sequences: Sequence) -> None:
        """Stop and forget sequences. This takes no lock, since the garbage collector may call it during a step."""
        for sequence in sequences:
            sequence.finished = True
            self._queues.pop(sequence, None)

    def in_turn(self, work: Callable[[], object], unless: Callable[[], object] = lambda: False) -> None:
        """Call `work` after all earlier callers. Return without it as soon as `unless` holds, which a lock cannot."""
        if self.is_inherited:
            raise KvplugError("This batch or stream began before the process forked. Start a new one in the child.")
        ticket = object()
        try:
            with self._turn_ended:
                self._tickets.append(ticket)
                self._turn_ended.wait_for(lambda: unless() or self._tickets[0] is ticket)
                if unless():
                    return
            work()
        finally:
            with self._turn_ended:
                if ticket in self._tickets:  # Ctrl-C may have come before it was appended
                    if self._tickets[0] is ticket:
                        self._turn_ended.notify_all()
                    self._tickets.remove(ticket)

    def step(self) -> None:
        """Step the engine and route its outputs. The caller must have the turn."""
        outputs = self.engine.step()
        try:
            self._route(outputs)
        except BaseException:
            # Any of the outputs may be lost, and their callers must not wait for them.
            self._route(
                (sequence, RequestError(sequence.request_index, KvplugError(INTERRUPTED))) for sequence, _ in outputs
            )
            raise

    def _route(self, outputs: Iterable[tuple[Sequence, Output]]) -> None:
        for sequence, output in outputs:
            if (queue := self._queues.get(sequence)) is not None:
                queue.append(output)
