"""FP8 weights, as ModelOpt writes them, and as transformers and vLLM do under the method `fp8`."""

import math

import torch

from kvplug_export.hf.checkpoint.lazy import Tensors
from kvplug_export.hf.checkpoint.schemes.scheme import Parts, Scheme, one_of, refuse_settings, setting
from kvplug_export.hf.checkpoint.schemes.tiled import block_tile, is_quantised, matrix_shape, take_tiled
from kvplug_export.io.checkpoint_files import Fields

BLOCK = 128
# Those of the method `fp8` that we know. Other tools use its name for scales with other meanings.
KNOWN_SETTINGS = {
    *("quant_method", "fmt", "weight_block_size", "scale_fmt", "expert_dtype", "dequantize"),
    *("activation_scheme", "kv_cache_scheme", "modules_to_not_convert", "modules_to_convert", "ignored_layers"),
}


class ModelOpt(Scheme):
    def __init__(self, settings: Fields) -> None:
        refuse_settings(settings, "pre_quant_scale")
        # With no algorithm, only the KV cache is quantised.
        algorithm = setting(settings, ("quant_algo",), "FP8")
        self._algorithm = one_of("ModelOpt algorithm", algorithm, ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo"))
        self._block = setting(settings, ("group_size",), BLOCK)

    def unpack(self, parts: Parts) -> Tensors:
        if not is_quantised(parts):
            return {}
        outputs, inputs = matrix_shape(parts)
        if self._algorithm == "fp8_pb_wo":
            tile = block_tile([self._block, self._block])
        else:
            tile = (outputs if self._algorithm == "fp8" else 1, inputs)
        return {parts.weight: take_tiled(parts, torch.float8_e4m3fn, tile)}


class Fp8(Scheme):
    def __init__(self, settings: Fields) -> None:
        refuse_settings(settings, *sorted(settings.keys() - KNOWN_SETTINGS))
        one_of("expert_dtype", setting(settings, ("expert_dtype",), "fp8"), ("fp8",))
        self._block = block_tile(setting(settings, ("weight_block_size",), [BLOCK, BLOCK]))

    def unpack(self, parts: Parts) -> Tensors:
        if not is_quantised(parts):
            return {}
        # Values are multiplied by either, whatever the name says.
        scales = "weight_scale" if parts.has("weight_scale") else "weight_scale_inv"
        tile = matrix_shape(parts) if math.prod(parts.peek(scales).shape) == 1 else self._block
        return {parts.weight: take_tiled(parts, torch.float8_e4m3fn, tile, scales)}
