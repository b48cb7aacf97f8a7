"""One layer's attention in our ops, as torch code for the tracer. Tensors are `[tokens, heads, size]`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvplug.errors import KvplugError
from kvplug.ops.attention import MAX_HEAD_SIZE
from kvplug.torch import merge_attention, mla_decode, mla_prefill, reshape_and_cache, xqa_attention
from kvplug_export.hf.indices import Indices
from kvplug_export.hf.streaming.lazy_weight import as_weight
from kvplug_export.hf.streaming.mosaic import Computed


def is_latent(module: Any) -> bool:
    """Whether a module of the model is multi-head latent attention."""
    return hasattr(module, "expand_kv")


class KeyValueAttention(torch.nn.Module):
    """Attention over a cache of keys and a cache of values."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, attributes: dict[str, Any], writes: bool) -> None:
        """Take the sizes from sample tensors. A layer that shares an earlier one's caches does not write them."""
        super().__init__()
        if (size := max(key.shape[2], value.shape[2])) > MAX_HEAD_SIZE:
            raise KvplugError(f"its heads have {size} values, but the ops take at most {MAX_HEAD_SIZE}.")
        self.heads = query.shape[1]
        self.attributes = attributes
        self.writes = writes
        self.cache_rows = {"key": key.shape[1:], "value": value.shape[1:]}

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, step: Indices, caches: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output and the written caches."""
        if self.writes:
            caches = reshape_and_cache(key, caches[0], step.slot_mapping, value, caches[1])
        return xqa_attention(query, caches[0], caches[1], *step.paged, **self.attributes), caches


# (latent, rotary key) -> (keys, values), each [batch, heads, tokens, size]
Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class LatentAttention(torch.nn.Module):
    """Multi-head latent attention, over one cache of latents and rotary keys.

    The step's own tokens are up-projected for MLAPrefill. What came before them is never up-projected: MLADecode reads
    it as it is cached, with the up-projections moved to the query and the output.
    """

    key_up: Tensor  # [heads, nope_size, latent_size]
    value_up: Tensor  # [heads, latent_size, value_size]

    def __init__(
        self, query: Tensor, latent: Tensor, rotary: Tensor, attributes: dict[str, Any], expand: Expand
    ) -> None:
        """Take the sizes from sample tensors, and the weights from `expand`, the model's own up-projection."""
        super().__init__()
        if odd := attributes.keys() - {"scale", "window"}:
            raise KvplugError(f"its latent attention has {min(odd)}, which MLAPrefill and MLADecode do not.")
        _, self.heads, key_size = query.shape
        self.attributes = {"scale": key_size**-0.5} | attributes
        self.cache_rows = {"latent": (1, latent.shape[2] + rotary.shape[2])}
        recover = partial(_up_projections, expand, latent.shape[2], rotary.shape[2])
        key_up, value_up = recover()
        self.register_buffer("key_up", _recomputed(key_up, lambda: recover()[0]).mT)
        self.register_buffer("value_up", _recomputed(value_up, lambda: recover()[1]))

    def forward(
        self, query: Tensor, latent: Tensor, rotary: Tensor, step: Indices, caches: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the output and the written cache."""
        row = torch.cat([latent, rotary], dim=2)
        cache = reshape_and_cache(row, caches[0], step.slot_mapping)
        if step.tree_mask is not None or "window" in self.attributes:
            # MLAPrefill has no tree mask, and attention to a prefix no window.
            return self._absorbed(query, [cache, *step.paged])[0], [cache]

        # Each weight is used as it is stored, here and in `_absorbed`, so that there is only one copy of it.
        latent = latent.squeeze(1)
        k_nope = (self.key_up @ latent.T).permute(2, 0, 1)
        v = (latent @ self.value_up).transpose(0, 1)
        indices = step.block_table, step.cu_seqlens_q, step.cu_seqlens_q, step.prefix_lens
        own = mla_prefill(query, k_nope, v, cache, *indices, return_lse=1, **self.attributes)
        prefix = self._absorbed(
            query, [cache, step.block_table, step.prefix_lens, step.cu_seqlens_q], causal=0, return_lse=1
        )
        return merge_attention(*own, *prefix)[0], [cache]

    def _absorbed(self, query: Tensor, paged: Sequence[Tensor], **attributes: int) -> list[Tensor]:
        """Attend through MLADecode, with the up-projections absorbed into the query and the output."""
        _, nope_size, latent_size = self.key_up.shape
        nope, rotary = query.split([nope_size, query.shape[2] - nope_size], dim=2)
        query = torch.cat([_by_head(nope, self.key_up), rotary], dim=2)
        given: dict[str, Any] = self.attributes | {"latent_size": latent_size, **attributes}
        results = mla_decode(query, *paged, **given)
        output, *lse = results if attributes.get("return_lse") else [results]
        return [_by_head(output, self.value_up), *lse]


def _by_head(rows: Tensor, weights: Tensor) -> Tensor:
    """Multiply each head's rows by its matrix. Heads are the matmul's batch, so that no weight is broadcast."""
    return (rows.transpose(0, 1) @ weights).transpose(0, 1)


def _recomputed(weights: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Return a lazy weight for these values, which are not kept. Its type is the narrowest that holds them."""
    if weights.is_meta:
        return weights
    exact = (dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(weights.to(dtype).float(), weights))
    return as_weight(Computed(compute, weights.shape, next(exact, weights.dtype)), weights.dtype)


@torch.no_grad()
def _up_projections(expand: Expand, latent_size: int, rotary_size: int) -> tuple[Tensor, Tensor]:
    """Recover the matrices behind `expand`, each `[heads, latent_size, size]`, and check that it is linear."""
    trial = torch.randn(1, latent_size + rotary_size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    rows = torch.cat([torch.eye(latent_size, latent_size + rotary_size), trial])
    keys, values = (part[0] for part in expand(*rows[None, None].split([latent_size, rotary_size], dim=3)))
    key_up = keys[:, :-1, :-rotary_size]
    value_up = values[:, :-1]
    if keys.is_meta:  # there are no values to check
        return key_up, value_up
    latent, rotary = trial[0].split([latent_size, rotary_size])
    expected = torch.cat([latent @ key_up, rotary.expand(len(keys), -1), latent @ value_up], dim=1)
    if (torch.cat([keys[:, -1], values[:, -1]], dim=1) - expected).abs().max() > 1e-3 * expected.abs().max():
        raise KvplugError("its keys and values are not a plain projection of the latent, with the rotary key last.")
    return key_up, value_up
