"""The sequences that wait to run, by request."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

from kvplug.runtime.sequence import Request, Sequence

Queues = OrderedDict[Request, deque[Sequence]]


class RequestQueue:
    """Requests take turns, and each one's sequences keep their order. No call goes through a whole backlog."""

    def __init__(self, sequences: Iterable[Sequence] = ()) -> None:
        self._all: Queues = OrderedDict()
        self._short: Queues = OrderedDict()  # some of the same queues
        for sequence in sequences:
            self.append(sequence)

    def __bool__(self) -> bool:
        return bool(self._all)

    def __iter__(self) -> Iterator[Sequence]:
        """Go through a copy, so that another thread may do it during a step."""
        return chain.from_iterable([list(queue) for queue in list(self._all.values())])

    def append(self, sequence: Sequence) -> None:
        self._queue_of(sequence.request).append(sequence)

    def put_back(self, sequence: Sequence, first: bool) -> None:
        """Make a sequence the next of its request, and that request the first or the last."""
        self._queue_of(sequence.request).appendleft(sequence)
        self._move(sequence.request, last=not first)

    def remove(self, sequence: Sequence) -> None:
        """Take out a sequence that starts to run. Its request has then had its turn."""
        self._all[sequence.request].remove(sequence)
        self._move(sequence.request, last=True)
        self._drop_finished([sequence.request])

    def fairest(self, running: Mapping[Request, int]) -> Sequence | None:
        """Return the next sequence of the first request that has the fewest running."""
        # One of these has none running, unless they are all that there are.
        requests = self._first(self._all, len(running) + 1)
        return self._all[min(requests, key=lambda request: running.get(request, 0))][0] if requests else None

    def short(self, count: int) -> list[Sequence]:
        """Return the first sequences of the short requests."""
        sequences = chain.from_iterable(self._short[request] for request in self._first(self._short, count))
        return list(islice((sequence for sequence in sequences if not sequence.finished), count))

    def _first(self, queues: Queues, count: int) -> list[Request]:
        """Return the first requests that have a sequence to run."""
        while self._drop_finished(requests := list(islice(queues, count))):
            pass
        return requests

    def _drop_finished(self, requests: Iterable[Request]) -> bool:
        """Drop the cancelled sequences at the front of these requests. Return whether that left any empty."""
        size = len(self._all)
        for request in requests:
            queue = self._all[request]
            while queue and queue[0].finished:
                queue.popleft()
            if not queue:
                self._short.pop(request, None)
                del self._all[request]
        return len(self._all) < size

    def _queue_of(self, request: Request) -> deque[Sequence]:
        queue = self._all.setdefault(request, deque())
        if request.is_short:
            self._short[request] = queue
        return queue

    def _move(self, request: Request, last: bool) -> None:
        self._all.move_to_end(request, last)
        if request.is_short:
            self._short.move_to_end(request, last)
