"""Recurrent layers in our ops, as torch code for the tracer. The first axis of each tensor is the tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.torch import causal_conv1d, gated_linear_attention
from kvplug_export.hf.indices import Indices
from kvplug_export.hf.streaming.lazy_weight import LazyWeight


class Recurrence(torch.nn.Module):
    """A layer that keeps one state for each sequence, in a pool. `forward` returns its output and the written pool."""

    kind: str  # that of its `PoolSpec`
    slot_shape: tuple[int, ...]
    output_shape: tuple[int, ...]  # for one token


class Convolution(Recurrence):
    """A causal depthwise convolution."""

    kind = "conv"
    weight: Tensor  # [channels, taps]
    bias: Tensor | None

    def __init__(self, source: Any, silu: bool, dilation: int) -> None:
        """Take the weights of `source`, a `Conv1d`."""
        super().__init__()
        channels, inputs, taps = source.weight.shape
        if inputs != 1 or taps < 2:
            raise KvplugError(
                f"it has a convolution with weights of {list(source.weight.shape)}, "
                "but the op is depthwise, over at least 2 tokens."
            )
        # It is small, and is stored in float32 like a norm.
        weight = source.weight.read() if isinstance(source.weight, LazyWeight) else source.weight.detach()
        self.register_buffer("weight", weight.squeeze(1).clone())
        self.register_buffer("bias", None if source.bias is None else source.bias.detach())
        self.attributes: dict[str, Any] = {"silu": int(silu), "dilation": dilation}
        self.slot_shape = ((taps - 1) * dilation, channels)
        self.output_shape = (channels,)

    def forward(self, hidden: Tensor, step: Indices, pools: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        output, written = causal_conv1d(hidden, self.weight, pools[0], *step.pooled, self.bias, **self.attributes)
        return output, [written]


class GatedDeltaRule(Recurrence):
    """Linear attention that decays its state, and corrects it towards each new value."""

    kind = "recurrent"

    def __init__(self, key: Tensor, value: Tensor, log_decay: Tensor, l2_norm: bool) -> None:
        """Take the sizes from sample tensors."""
        super().__init__()
        if log_decay.ndim != 2:
            raise KvplugError("its delta rule has a decay for each channel, but the op has one for each head.")
        _, heads, value_size = value.shape
        self.l2_norm = int(l2_norm)
        self.slot_shape = (heads, key.shape[2], value_size)
        self.output_shape = (heads, value_size)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        step: Indices,
        pools: Sequence[Tensor],
    ) -> tuple[Tensor, Sequence[Tensor]]:
        output, written = gated_linear_attention(
            query, key, value, log_decay, pools[0], *step.pooled, beta, l2_norm=self.l2_norm
        )
        return output, [written]


class Mamba2Scan(Recurrence):
    """Mamba-2's state-space model, which is linear attention with C as the query and B as the key."""

    kind = "recurrent"
    rate: Tensor  # A, [heads]
    skip: Tensor  # D, [heads, 1]
    dt_bias: Tensor

    def __init__(self, mixer: Any) -> None:
        """Take the weights and sizes that transformers' scan reads from `mixer`."""
        super().__init__()
        self.register_buffer("rate", -mixer.A_log.detach().exp())
        self.register_buffer("skip", mixer.D.detach()[:, None].clone())
        self.register_buffer("dt_bias", mixer.dt_bias.detach())
        self.dt_limit = tuple(map(float, mixer.time_step_limit))
        self.groups = mixer.n_groups
        self.slot_shape = (mixer.num_heads, mixer.ssm_state_size, mixer.head_dim)
        self.output_shape = (mixer.num_heads * mixer.head_dim,)

    def forward(
        self, hidden: Tensor, b: Tensor, c: Tensor, dt: Tensor, step: Indices, pools: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        heads, state_size, head_size = self.slot_shape
        dt = torch.nn.functional.softplus(dt + self.dt_bias)
        low, high = self.dt_limit
        if low > 0:
            dt = dt.clamp(min=low)
        if high < torch.inf:
            dt = dt.clamp(max=high)
        hidden = hidden.reshape(-1, heads, head_size)
        query = c.reshape(-1, self.groups, state_size)
        key = b.reshape(-1, self.groups, state_size)
        output, written = gated_linear_attention(
            query, key, hidden * dt[..., None], dt * self.rate, pools[0], *step.pooled, scale=1.0
        )
        return (output + self.skip * hidden).flatten(1), [written]
