"""Drafts by prompt lookup: what followed the sequence's last tokens where they came before."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from kvplug.model.step import Segment
from kvplug.runtime.request import Request
from kvplug.runtime.speculative.drafts import Branches, Drafter

PLACES = 16  # the latest ones of each pair of tokens are remembered
LONGEST_MATCH = 32


class PromptLookup(Drafter):
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Request, _PairIndex] = WeakKeyDictionary()

    def propose(self, step: Mapping[Request, Segment], budgets: Mapping[Request, int]) -> Mapping[Request, Branches]:
        return {
            request: self._indexes.setdefault(request, _PairIndex()).branches(request.tokens, budget)
            for request, budget in budgets.items()
        }


class _PairIndex:
    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, int], deque[int]] = defaultdict(lambda: deque(maxlen=PLACES))
        self._indexed = 2

    def branches(self, tokens: Sequence[int], budget: int) -> Branches:
        for place in range(self._indexed, len(tokens)):
            self._after[tokens[place - 2], tokens[place - 1]].append(place)
        self._indexed = max(self._indexed, len(tokens))
        places = self._after.get((tokens[-2], tokens[-1]), ()) if len(tokens) > 2 else ()
        ranked = sorted(((_match_length(tokens, place), place) for place in places), reverse=True)
        # A short match is often chance, so it gets a short draft. One that runs into the end repeats itself.
        return [
            [tokens[place + ahead % (len(tokens) - place)] for ahead in range(min(budget, 2 * matched - 3))]
            for matched, place in ranked
            if 2 * matched > ranked[0][0]
        ]


def _match_length(tokens: Sequence[int], place: int) -> int:
    most = min(place, LONGEST_MATCH)
    return next((back for back in range(most) if tokens[place - 1 - back] != tokens[-1 - back]), most)
