"""Draft tokens: guesses at a sequence's next tokens, which one step of the model can verify."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvplug.backends.base import Limits
from kvplug.backends.states import Moves
from kvplug.model.spec import BLOCKS, WINDOW_BLOCKS, CacheSize, ModelSpec
from kvplug.model.step import Segment

if TYPE_CHECKING:  # the command line reads the constants below, and must not wait for a tokenizer to be imported
    from kvplug.runtime.sequence import Sequence

LOOKUP = "lookup"  # the value of `draft` that asks for prompt lookup
DEFAULT_DRAFTS = 8
MAX_DRAFTS = 31  # with the root they fill one word of the tree mask

Branches = list[list[int]]  # the likeliest first


class Tree:
    """A trie of up to `budget` drafts, under node 0, which is the sequence's last token.

    The first branch is stored where its tokens would be, so its KV rows never have to move.
    """

    def __init__(self, root: int, branches: Branches, budget: int) -> None:
        self.tokens = [root]
        self.parents = [-1]
        self.depths = [0]
        self.children: dict[tuple[int, int], int] = {}  # by parent and token
        for branch in branches:
            node = 0
            for token in branch:
                if (node, token) not in self.children:
                    if len(self.tokens) > budget:
                        return
                    self.children[node, token] = len(self.tokens)
                    self.tokens.append(token)
                    self.parents.append(node)
                    self.depths.append(self.depths[node] + 1)
                node = self.children[node, token]

    @property
    def is_chain(self) -> bool:
        return self.parents == list(range(-1, len(self.parents) - 1))


def with_drafts(root: Segment, tokens: list[int], draft_slots: list[int]) -> Segment:
    """Return a decode segment with these tokens, which are its own and then drafts, and with logits for each.

    Recurrent layers write their state after every one of them, since any may be the last that is accepted.
    """
    segment = root._replace(tokens=tokens, logits=len(tokens))
    if root.slot is None:
        return segment
    return segment._replace(snapshots=dict(enumerate([root.slot, *draft_slots][: len(tokens)])))


def compaction_moves(segment: Segment, branch: list[int], block_size: int) -> Moves:
    """Return the (source, target) slots that compact the accepted drafts' KV rows."""

    def moves(blocks: abc.Sequence[int]) -> list[tuple[int, int]]:
        places = (divmod(segment.start + offset, block_size) for offset in range(branch[-1] + 1))
        slots = [blocks[block] * block_size + row for block, row in places]
        return [(slots[node], slots[depth]) for depth, node in enumerate(branch) if node != depth]

    tables = {BLOCKS: segment.blocks, WINDOW_BLOCKS: segment.window_blocks}
    return {name: moves(blocks) for name, blocks in tables.items() if blocks}


class Drafter(ABC):
    """A source of drafts."""

    @property
    def specs(self) -> list[ModelSpec]:
        """The models that it runs. Their states use the target's block and slot numbers."""
        return []

    def shared_limits(self, limits: Limits) -> Limits:
        """Return the limits that both the target model and this drafter can keep."""
        return limits

    def allocate(self, size: CacheSize) -> None:  # noqa: B027
        """Start again with an empty cache of the target's size."""

    def resize(self, size: CacheSize, moves: Moves) -> None:  # noqa: B027
        """Follow the target's `ModelRunner.resize`."""

    @abstractmethod
    def propose(
        self, step: Mapping["Sequence", Segment], budgets: Mapping["Sequence", int]
    ) -> Mapping["Sequence", Branches]:
        """Return drafts for the sequences in `budgets`, which have room for that many. It is called for every step."""

    def accept(self, last_nodes: Mapping["Sequence", int]) -> None:  # noqa: B027
        """Learn, after a step, at which node each sequence's accepted branch ends."""
