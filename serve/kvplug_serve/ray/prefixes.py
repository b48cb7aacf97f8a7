"""Which replica a prompt should go to: the one that has seen most of it, unless that one is overloaded."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, islice

from kvplug.model.spec import BLOCK_SIZE
from kvplug.runtime.text.messages import as_string
from kvplug_serve.protocol import Prompt

BLOCK_CHARACTERS = 4 * BLOCK_SIZE
MAX_HASHES = 4096
REMEMBERED_HASHES = 1 << 16
# A replica is overloaded with more than LOAD_RATIO times the idlest one's requests, plus LOAD_SLACK.
LOAD_RATIO = 1.25
LOAD_SLACK = 1


def prefix_hashes(prompt: Prompt) -> list[int]:
    """Return a hash of the prompt up to the end of each block. They need no tokenizer, and hold in this process."""
    chain = accumulate(_blocks(prompt), lambda before, block: hash((before, block)), initial=0)
    return list(islice(chain, 1, 1 + MAX_HASHES))


def _blocks(prompt: Prompt) -> Iterator[Hashable]:
    if isinstance(prompt, str):
        yield from (prompt[start : start + BLOCK_CHARACTERS] for start in range(0, len(prompt), BLOCK_CHARACTERS))
    elif isinstance(prompt[0], int):
        yield from (tuple(prompt[start : start + BLOCK_SIZE]) for start in range(0, len(prompt), BLOCK_SIZE))
    else:
        # A message ends a block, so that even a short first turn leads back to the replica that has its reply.
        for message in prompt:
            assert isinstance(message, dict)
            yield from _blocks(f"{message['role']}:{as_string(message)['content']}")


class PrefixTable:
    """Remembers which prefixes each replica was lately sent. A wrong guess at its cache costs only time."""

    def __init__(self) -> None:
        # Both the replicas and their hashes are in order of last use.
        self._seen: dict[Hashable, OrderedDict[int, None]] = {}

    def rank(self, hashes: Sequence[int], loads: Mapping[Hashable, int]) -> list[Hashable]:
        """Return the replicas of `loads`, best first for a prompt's `prefix_hashes`, and forget all others."""
        self._seen = {replica: seen for replica, seen in self._seen.items() if replica in loads}
        last_use = {replica: place for place, replica in enumerate(self._seen)}
        max_load = LOAD_RATIO * min(loads.values(), default=0) + LOAD_SLACK

        def key(replica: Hashable) -> tuple[int, ...]:
            return loads[replica] > max_load, -self._shared(hashes, replica), loads[replica], last_use.get(replica, -1)

        return sorted(loads, key=key)

    def remember(self, hashes: Sequence[int], replica: Hashable) -> None:
        seen = self._seen[replica] = self._seen.pop(replica, OrderedDict())
        # Backwards, so that a prompt's end is forgotten before its start, as in the cache.
        for block_hash in reversed(hashes):
            seen[block_hash] = None
            seen.move_to_end(block_hash)
        while len(seen) > REMEMBERED_HASHES:
            seen.popitem(last=False)

    def _shared(self, hashes: Sequence[int], replica: Hashable) -> int:
        seen = self._seen.get(replica, ())
        return next((count for count, block_hash in enumerate(hashes) if block_hash not in seen), len(hashes))
