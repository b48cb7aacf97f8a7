"""A layer's experts with no data-dependent shape, as torch code for the tracer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.graph.metadata import EXPERTS_KEY, FIRST_MATMUL, PICK


class AllExperts(torch.nn.Module):
    """Every expert takes every token, and each token then picks the results of its own.

    Two nodes are marked, by which `kvplug.graph.passes.experts` finds the work that it can leave out.
    """

    up: Tensor  # [experts, hidden size, inner size], twice as wide with a gate
    down: Tensor  # [experts, inner size, hidden size]
    up_bias: Tensor | None  # [experts, 1, size]
    down_bias: Tensor | None

    def __init__(self, source: Any) -> None:
        """Take the weights of `source`, a module of transformers' experts interface."""
        super().__init__()
        if source.has_post_expert_norm:
            raise KvplugError("its experts have norms of their own.")
        # Wrapped, so that torch does not register an activation module as a part of this one.
        self.activate = partial(source._apply_gate if source.has_gate else source.act_fn)
        for ours, theirs in (("up", "gate_up_proj" if source.has_gate else "up_proj"), ("down", "down_proj")):
            weights = getattr(source, theirs).detach()
            self.register_buffer(ours, weights if source.is_transposed else weights.mT)
            bias = getattr(source, f"{theirs}_bias").detach()[:, None] if source.has_bias else None
            self.register_buffer(f"{ours}_bias", bias)

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix the chosen experts' results. `hidden` is `[tokens, size]`, and the others are `[tokens, top_k]`."""
        tokens, size = hidden.shape
        experts, _, width = self.up.shape
        inner = _biased(_marked(FIRST_MATMUL, "MatMul", hidden, self.up, (experts, tokens, width)), self.up_bias)
        results = _biased(self.activate(inner) @ self.down, self.down_bias)
        rows = chosen * tokens + torch.arange(tokens)[:, None]
        picked = _marked(PICK, "Gather", results.reshape(-1, size), rows, (*chosen.shape, size))
        return (picked * shares[..., None]).sum(dim=1)


def _biased(rows: Tensor, bias: Tensor | None) -> Tensor:
    return rows if bias is None else rows + bias


def _marked(mark: str, op: str, first: Tensor, second: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.onnx.ops.symbolic(
        op, [first, second], dtype=first.dtype, shape=shape, metadata_props={EXPERTS_KEY: mark}
    )
