"""LatentLayer and HybridLatentLayer: the cache write and the attention of one MLA layer."""

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ops.attention import KEY_SIZE, LATENT_PAGES, MAX_HEAD_SIZE, TREE_MASK, VALUE_SIZE
from kvplug.ops.fused.attention_schedule import PREFIX_LENS, schedule_tensor
from kvplug.ops.fused.parts import STEP_INPUTS, attributes_of, check_indices, stored_reference
from kvplug.ops.mla_decode import MLA_DECODE
from kvplug.ops.mla_prefill import MLA_PREFILL
from kvplug.ops.reshape_and_cache import RESHAPE_AND_CACHE
from kvplug.ops.schema import ACTIVATION, CACHE, FUSED_DOMAIN, NUM_HEADS, TOKENS, Call, Dim, Op, Tensor

INPUTS = (
    *MLA_DECODE.inputs[:2],
    Tensor("row", ACTIVATION, (TOKENS, LATENT_PAGES[2], KEY_SIZE), "The step's latents and rotary keys."),
    *STEP_INPUTS,
)
OUTPUTS = (
    MLA_DECODE.outputs[0],
    Tensor("latent_cache_out", CACHE, (*LATENT_PAGES, KEY_SIZE), "`latent_cache`, written.", updates="latent_cache"),
)


def extra_check(call: Call) -> None:
    sizes = call.known_sizes
    if "key_size" not in sizes:
        return
    rotary_size = sizes["key_size"] - call.attributes["latent_size"]
    if rotary_size < 0:
        raise KvplugError(f"attribute latent_size is more than the {sizes['key_size']} values of a row.")
    if {"query_size", "nope_size"} <= sizes.keys() and not 0 < rotary_size == sizes["query_size"] - sizes["nope_size"]:
        raise KvplugError(f"own_q's heads must have k_nope's values, and then the {rotary_size} of a rotary key.")


def _written(call: Call, inputs: dict[str, Array]) -> Array:
    attributes = {"has_value": 0, "k_scales": [call.attributes["cache_scale"]]}
    operands = map(inputs.get, ("row", "latent_cache", "slot_mapping"))
    return stored_reference(RESHAPE_AND_CACHE, [*operands], attributes)[0]


def reference(call: Call, *arrays: Array) -> list[Array]:
    inputs = dict(zip(call.inputs, arrays, strict=True))
    cache = _written(call, inputs)
    indices = map(inputs.get, ("block_table", "seq_lens", "cu_seqlens_q", "tree_mask"))
    return [*stored_reference(MLA_DECODE, [inputs["q"], cache, *indices], call.attributes), cache]


def hybrid_reference(call: Call, *arrays: Array) -> list[Array]:
    inputs = dict(zip(call.inputs, arrays, strict=True))
    cache = _written(call, inputs)
    table, prefix_lens, bounds = (inputs[name] for name in ("block_table", "prefix_lens", "cu_seqlens_q"))
    given = {**call.attributes, "return_lse": 1}
    prefix, prefix_lse = stored_reference(
        MLA_DECODE, [inputs["q"], cache, table, prefix_lens, bounds], given | {"causal": 0}
    )
    own, own_lse = stored_reference(
        MLA_PREFILL, [*map(inputs.get, ("own_q", "k_nope", "v")), cache, table, bounds, bounds, prefix_lens], given
    )
    lse = np.logaddexp(prefix_lse, own_lse)
    lse[lse == -np.inf] = 0  # padding, where both parts are 0
    return [prefix * np.exp(prefix_lse - lse)[..., None], cache, own * np.exp(own_lse - lse)[..., None]]


LATENT_LAYER = Op(
    "LatentLayer",
    domain=FUSED_DOMAIN,
    doc="Writes the step's rows to the latent cache, and attends causally as MLADecode does.",
    inputs=(*INPUTS, TREE_MASK),
    outputs=OUTPUTS,
    attributes=attributes_of(MLA_DECODE, "latent_size", "scale", "cache_scale", "window"),
    reference=reference,
    extra_check=extra_check,
    check_indices=check_indices,
)

HYBRID_LATENT_LAYER = Op(
    "HybridLatentLayer",
    domain=FUSED_DOMAIN,
    doc=(
        "Writes the step's rows to the latent cache. It attends to each sequence's prefix as MLADecode does, and to "
        "the step's own tokens as MLAPrefill does, and weights each part by its share of the softmax. The layer's "
        "result is `own_output` plus the up-projection of `output`. Only that sum is defined: a step without "
        "prefills may attend to all its keys in the cache, and leave `own_output` 0."
    ),
    inputs=(
        *INPUTS,
        schedule_tensor("own_schedule"),
        PREFIX_LENS,
        Tensor("own_q", ACTIVATION, (TOKENS, NUM_HEADS, Dim("query_size", 1, MAX_HEAD_SIZE)), "MLAPrefill's `q`."),
        Tensor("k_nope", ACTIVATION, (TOKENS, NUM_HEADS, Dim("nope_size", minimum=1)), "The step's up-projected keys."),
        Tensor("v", ACTIVATION, (TOKENS, NUM_HEADS, VALUE_SIZE), "Its up-projected values."),
    ),
    outputs=(*OUTPUTS, Tensor("own_output", ACTIVATION, (TOKENS, NUM_HEADS, VALUE_SIZE), "The own tokens' part.")),
    attributes=attributes_of(MLA_DECODE, "latent_size", "scale", "cache_scale"),
    reference=hybrid_reference,
    extra_check=extra_check,
    check_indices=check_indices,
)
