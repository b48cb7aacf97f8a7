"""Drafts by prompt lookup (n-gram matching): what followed the sequence's last tokens where they came before."""

from collections import defaultdict, deque
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from kvplug.model.step import Segment
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.speculative.drafts import Branches, Drafter

MAX_OCCURRENCES = 16  # how many of each bigram's latest occurrences are remembered
MAX_MATCH = 32


class PromptLookup(Drafter):
    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, _BigramIndex] = WeakKeyDictionary()

    def propose(self, step: Mapping[Sequence, Segment], budgets: Mapping[Sequence, int]) -> Mapping[Sequence, Branches]:
        return {
            sequence: self._indexes.setdefault(sequence, _BigramIndex()).branches(sequence.tokens, budget)
            for sequence, budget in budgets.items()
        }


class _BigramIndex:
    """The positions that follow each pair of tokens in one sequence."""

    def __init__(self) -> None:
        self._after: defaultdict[tuple[int, int], deque[int]] = defaultdict(lambda: deque(maxlen=MAX_OCCURRENCES))
        self._indexed = 2

    def branches(self, tokens: list[int], budget: int) -> Branches:
        """Return the continuations of the longest matches: those over half as long as the best."""
        for position in range(self._indexed, len(tokens)):
            self._after[tokens[position - 2], tokens[position - 1]].append(position)
        self._indexed = max(self._indexed, len(tokens))
        positions = self._after.get((tokens[-2], tokens[-1]), ()) if len(tokens) > 2 else ()
        ranked = sorted(((_match_length(tokens, position), position) for position in positions), reverse=True)
        # A short match is often chance, so it gets a short draft. One that runs into the end repeats itself.
        return [
            [tokens[position + ahead % (len(tokens) - position)] for ahead in range(min(budget, 2 * matched - 3))]
            for matched, position in ranked
            if 2 * matched > ranked[0][0]
        ]


def _match_length(tokens: list[int], position: int) -> int:
    """Return how many tokens before `position` equal the sequence's last ones."""
    limit = min(position, MAX_MATCH)
    return next((back for back in range(limit) if tokens[position - 1 - back] != tokens[-1 - back]), limit)
