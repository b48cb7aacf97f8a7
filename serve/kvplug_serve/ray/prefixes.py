"""Which replica a prompt should go to: the one that has seen most of it, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, islice
from typing import Generic, TypeVar

from kvplug.model.spec import BLOCK_SIZE
from kvplug.runtime.text.messages import as_string
from kvplug_serve.jobs import Prompt

Replica = TypeVar("Replica", bound=Hashable)

BLOCK_CHARACTERS = 4 * BLOCK_SIZE
MAX_MARKS = 4096
REMEMBERED_MARKS = 1 << 16
# A replica is overloaded with more than LOAD_RATIO times the idlest one's requests, plus LOAD_SLACK.
LOAD_RATIO, LOAD_SLACK = 1.25, 1


def marks(prompt: Prompt) -> list[int]:
    """A hash of the prompt up to the end of each block, valid in this process. It takes no tokenizer."""
    chain = accumulate(_blocks(prompt), lambda before, block: hash((before, block)), initial=0)
    return list(islice(chain, 1, 1 + MAX_MARKS))


def _blocks(prompt: Prompt) -> Iterator[Hashable]:
    if isinstance(prompt, str):
        yield from (prompt[start : start + BLOCK_CHARACTERS] for start in range(0, len(prompt), BLOCK_CHARACTERS))
    elif isinstance(prompt[0], int):
        yield from (tuple(prompt[start : start + BLOCK_SIZE]) for start in range(0, len(prompt), BLOCK_SIZE))
    else:
        # A message ends a block, so that even a short first turn leads back to the replica that has its answer.
        for message in prompt:
            assert isinstance(message, dict)
            yield from _blocks(f"{message['role']}:{as_string(message)['content']}")


class PrefixTable(Generic[Replica]):
    """What was lately sent where. It is a guess at the replicas' caches: a wrong one costs only time."""

    def __init__(self) -> None:
        # Both the replicas and their marks are in order of last use.
        self._seen: dict[Replica, OrderedDict[int, None]] = {}

    def rank(self, prompt: Sequence[int], loads: Mapping[Replica, int]) -> list[Replica]:
        """The replicas of `loads`, best first, for a prompt's `marks`. Others are forgotten."""
        self._seen = {replica: seen for replica, seen in self._seen.items() if replica in loads}
        turn = {replica: place for place, replica in enumerate(self._seen)}
        most = LOAD_RATIO * min(loads.values(), default=0) + LOAD_SLACK

        def key(replica: Replica) -> tuple[int, ...]:
            return loads[replica] > most, -self._shared(prompt, replica), loads[replica], turn.get(replica, -1)

        return sorted(loads, key=key)

    def remember(self, prompt: Sequence[int], replica: Replica) -> None:
        seen = self._seen[replica] = self._seen.pop(replica, OrderedDict())
        # Backwards, so that a prompt's end is forgotten before its start, as in the cache.
        for mark in reversed(prompt):
            seen[mark] = None
            seen.move_to_end(mark)
        while len(seen) > REMEMBERED_MARKS:
            seen.popitem(last=False)

    def _shared(self, prompt: Sequence[int], replica: Replica) -> int:
        seen = self._seen.get(replica, ())
        return next((count for count, mark in enumerate(prompt) if mark not in seen), len(prompt))
