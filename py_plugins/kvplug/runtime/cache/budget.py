"""Sharing the memory of the paged caches between the pools of full and window layers."""

from collections.abc import Mapping

from kvplug.runtime.cache.paged import PagedManager
from kvplug.runtime.cache.sizing import CachePlan
from kvplug.runtime.sequence import Sequence

# Dividing the memory anew copies the cache, so it is not done for less slack than this share, unless it must be.
MIN_SLACK = 1 / 16

Needs = Mapping[PagedManager, int]  # the blocks that each pool must have available


class PagedBudget:
    """Grows the pools on demand, and takes memory from one for the other once there is no more."""

    def __init__(self, plan: CachePlan, block_bytes: Mapping[PagedManager, int]) -> None:
        self._plan = plan
        self._block_bytes = block_bytes

    def grow(self, needs: Needs, sequence: Sequence) -> bool:
        """Double the pools that lack blocks, as far as memory allows. Return whether the needs are met."""
        plan = self._plan
        for manager, blocks in needs.items():
            pool = manager.pool
            if pool.spare >= blocks:
                continue
            most = self._most_blocks(manager, plan.budget(sequence.max_cached))
            while pool.available < blocks and pool.num_blocks < most:
                pool.grow(min(2 * pool.num_blocks, most))
            most = min(self._most_blocks(manager, plan.bytes_of(plan.first_blocks)), plan.first_blocks)
            while pool.spare < blocks and pool.num_blocks < most:
                pool.grow(min(2 * pool.num_blocks, most))
        return all(manager.pool.available >= blocks for manager, blocks in needs.items())

    def divide_anew(self, needs: Needs, sequence: Sequence, running: list[Sequence]) -> bool:
        """Give each pool what it uses and needs, and an equal part of the rest. Return whether that could be done."""
        least = {manager: max(manager.pool.used + needs[manager], 1) for manager in self._block_bytes}
        allocated = sum(manager.pool.num_blocks * nbytes for manager, nbytes in self._block_bytes.items())
        budget = max(self._plan.budget(sequence.max_cached), allocated)
        slack = budget - sum(least[manager] * nbytes for manager, nbytes in self._block_bytes.items())
        is_alone = all(other is sequence for other in running)
        most = self._plan.limits.pool_blocks
        if slack < (0 if is_alone else MIN_SLACK * budget) or max(least.values()) > most:
            return False
        for manager, nbytes in self._block_bytes.items():
            manager.resize(min(least[manager] + slack // len(least) // nbytes, most), running)
        return True

    def _most_blocks(self, manager: PagedManager, budget: int) -> int:
        """Return the size that a pool can have within a budget, if the other keeps its own."""
        others = sum(each.pool.num_blocks * nbytes for each, nbytes in self._block_bytes.items() if each is not manager)
        return min((budget - others) // self._block_bytes[manager], self._plan.limits.pool_blocks)
