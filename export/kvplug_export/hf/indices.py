"""The inputs of a step that our ops read, as the tracer sees them."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass
class Indices:
    """What follows from these is computed once, for all layers."""

    slot_mapping: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    tree_mask: Tensor | None = None
    initial_state_slots: Tensor | None = None
    state_slot_mapping: Tensor | None = None

    @property
    def paged(self) -> list[Tensor]:
        """The inputs that follow the caches in XQAAttention and MLADecode."""
        tables = [self.block_table, self.seq_lens, self.cu_seqlens_q]
        return tables if self.tree_mask is None else [*tables, self.tree_mask]

    @property
    def pooled(self) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs that follow the pool in CausalConv1d and GatedLinearAttention."""
        assert self.initial_state_slots is not None
        assert self.state_slot_mapping is not None
        return self.initial_state_slots, self.state_slot_mapping, self.cu_seqlens_q

    @cached_property
    def prefix_lens(self) -> Tensor:
        """How many tokens each sequence had before the step."""
        return self.seq_lens - (self.cu_seqlens_q[1:] - self.cu_seqlens_q[:-1])
