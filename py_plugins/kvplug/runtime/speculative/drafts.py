"""Guesses at a sequence's next tokens, which one step of the model can verify."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from kvplug.backends.base import Limits
from kvplug.model.step import Segment
from kvplug.runtime.request import Request

LOOKUP = "lookup"  # the `draft` that is no model
DEFAULT_DRAFTS = 8
MAX_DRAFTS = 31  # with the root they fill one word of the tree mask


class Tree:
    """Node 0 is the sequence's last token. The first branch lies where its tokens would, so it never has to move."""

    def __init__(self, root: int, budget: int = 0) -> None:
        self.tokens, self.parents, self._budget = [root], [-1], budget
        self._children: dict[tuple[int, int], int] = {}

    @property
    def is_chain(self) -> bool:
        return all(parent == node - 1 for node, parent in enumerate(self.parents))

    def child(self, node: int, token: int) -> int | None:
        return self._children.get((node, token))

    def add(self, branch: Sequence[int]) -> None:
        """As much of it as the budget allows."""
        node = 0
        for token in branch:
            if (node, token) not in self._children:
                if len(self.tokens) > self._budget:
                    return
                self._children[node, token] = len(self.tokens)
                self.tokens.append(token)
                self.parents.append(node)
            node = self._children[node, token]


Branches = list[list[int]]  # the likeliest first


class Drafter(ABC):
    def narrowed(self, limits: Limits) -> Limits:
        """The limits that it and the model can both keep."""
        return limits

    def resize(self, num_blocks: int) -> None:  # noqa: B027
        """The model's cache is about to be replaced with one of that size."""

    @abstractmethod
    def propose(self, step: Mapping[Request, Segment], budgets: Mapping[Request, int]) -> Mapping[Request, Branches]:
        """Called before every step. Each request in `budgets` has room for that many drafts."""

    def follow(self, last_nodes: Mapping[Request, int]) -> None:  # noqa: B027
        """Called after a step, with the node at which each accepted branch ends."""
