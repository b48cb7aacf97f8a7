"""compressed-tensors, which llm-compressor writes. Each group of modules has its own settings.

weight             int8 or fp8 [outputs, inputs]; or else
weight_packed      int32 [outputs, inputs * bits / 32], with weight_shape
weight_scale       one for the tensor, or for each channel, group or block
weight_zero_point  likewise, and in a packed weight packed along the outputs
weight_g_idx       [inputs], the group of each input
"""

import re

import torch

from kvplug.dtypes import Array
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors
from kvplug_export.hf.checkpoint.schemes import mxfp4
from kvplug_export.hf.checkpoint.schemes.packing import as_array, centred, covering, unpack
from kvplug_export.hf.checkpoint.schemes.scheme import (
    PACKED,
    Parts,
    Scheme,
    ceil_div,
    group_size,
    one_of,
    refuse_settings,
    setting,
)
from kvplug_export.hf.checkpoint.schemes.tiled import (
    Tile,
    TiledWeight,
    block_tile,
    is_quantised,
    matrix_shape,
    take_tiled,
)
from kvplug_export.hf.checkpoint.schemes.weight import integer_type
from kvplug_export.io.checkpoint_files import Fields, section

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized")
INDEX_TYPES = (torch.int32, torch.int64)


class CompressedTensors(Scheme):
    def __init__(self, settings: Fields) -> None:
        settings = settings | section(settings, "quantization_config")  # where the first versions put them
        refuse_settings(settings, "transform_config", "moe_sparsity_config")
        one_of("sparsity format", section(settings, "sparsity_config").get("format", "dense"), ("dense",))
        self._groups: dict[str, Group] = {}
        for name in (groups := section(settings, "config_groups")):
            fields = section(groups, name)
            if section(fields, "weights"):
                group = Group(fields["weights"], fields.get("format") or settings.get("format"))
                self._groups |= dict.fromkeys(map(str, fields.get("targets") or []), group)

    def unpack(self, parts: Parts) -> Tensors:
        # What the settings ignore is stored as floats.
        if not (parts.has("weight_packed") or is_quantised(parts)):
            return {}
        return {parts.weight: self._group(parts).take(parts)}

    def _group(self, parts: Parts) -> "Group":
        """Return the group that names the module, or else has a pattern for it, or else names its class."""
        names = {parts.module, parts.names.own(parts.weight).removesuffix(".weight")}
        module = parts.names.module(parts.weight)
        # An expert is a Linear in the checkpoint, and only a part of a stack in the model.
        classes = ["Linear"] if module is None else [kind.__name__ for kind in type(module).__mro__]
        targets = sorted(self._groups)
        patterns = [target for target in targets if target.startswith("re:")]
        matches = [
            *(target for target in targets if target in names),
            *(target for target in patterns if any(re.match(target.removeprefix("re:"), name) for name in names)),
            *(target for target in targets if target in classes),
        ]
        if not matches:
            raise RefusalError(f"{parts.module} is quantised, but none of its config_groups targets it.")
        return self._groups[matches[0]]


class Group:
    """How the weights of some modules are quantised."""

    def __init__(self, weights: Fields, form: object) -> None:
        self._format = one_of("compressed-tensors format", form, FORMATS)
        self._is_float = one_of("type of weight", weights.get("type", "int"), ("int", "float")) == "float"
        float_bits = (4,) if self._format == "mxfp4-pack-quantized" else (8,)
        self.bits = one_of("number of bits", weights.get("num_bits", 8), float_bits if self._is_float else range(2, 9))
        self._size = weights.get("group_size")
        implied = {None: "tensor", -1: "channel"}.get(self._size if isinstance(self._size, int) else None, "group")
        strategy = setting(weights, ("strategy",), implied)
        self._strategy = one_of("strategy", strategy, ("tensor", "channel", "group", "block"))
        self._block = weights.get("block_structure")
        self._is_symmetric = weights.get("symmetric", True)
        self._is_ordered = weights.get("actorder") in (True, "group", "dynamic")

    def take(self, parts: Parts) -> TiledWeight | mxfp4.Mxfp4Weight:
        if self._format == "mxfp4-pack-quantized":
            return _take_mxfp4(parts)
        stored_type = torch.float8_e4m3fn if self._is_float else torch.int8
        if self._format == "pack-quantized":
            weight: TiledWeight = PackedWeight(parts, self)
        else:
            weight = take_tiled(parts, stored_type, self.tile(matrix_shape(parts)))
        if parts.has("weight_zero_point") or not self._is_symmetric:
            rows, columns = weight.grid
            can_be_packed = isinstance(weight, PackedWeight) and rows == weight.outputs
            if can_be_packed and parts.peek("weight_zero_point").dtype in PACKED:
                weight.zeros = parts.take("weight_zero_point", PACKED, ceil_div(rows * self.bits, 32), columns)
            else:
                weight.zeros = parts.take("weight_zero_point", (stored_type,), rows, columns)
        if parts.has("weight_g_idx") or self._is_ordered:
            weight.groups = parts.take("weight_g_idx", INDEX_TYPES, weight.inputs)
        return weight

    def tile(self, shape: tuple[int, int]) -> Tile:
        if self._strategy == "tensor":
            return shape
        if self._strategy == "block":
            return block_tile(self._block)
        return 1, group_size(self._size if self._strategy == "group" else -1, shape[1])


class PackedWeight(TiledWeight):
    def __init__(self, parts: Parts, group: Group) -> None:
        self._bits = group.bits
        outputs, words = parts.sizes("weight_packed", axes=2)
        # The last word may not be full, and weight_shape cannot be read before the download.
        known = parts.names.shape(parts.weight)
        shape = (outputs, known[-1] if known else words * 32 // self._bits)
        data = parts.take("weight_packed", PACKED, outputs, ceil_div(shape[1] * self._bits, 32))
        super().__init__(parts, data, shape, integer_type(self._bits), group.tile(shape), "weight_scale")
        parts.take("weight_shape", INDEX_TYPES, 2)

    def values(self, outputs: slice) -> Array:
        return centred(unpack(super().values(outputs), self._bits)[:, : self.inputs], self._bits)

    def zero_points(self, outputs: slice) -> Array | None:
        if self.zeros is None or self.zeros.dtype not in PACKED:
            return super().zero_points(outputs)
        rows, wanted = covering(outputs, self.outputs, self._bits)
        words = as_array(self.zeros.read()).reshape(-1, self.grid[1])[rows]
        return centred(unpack(words.T, self._bits)[:, wanted], self._bits).T


def _take_mxfp4(parts: Parts) -> mxfp4.Mxfp4Weight:
    outputs, size = parts.sizes("weight_packed", axes=2)
    blocks = ceil_div(2 * size, mxfp4.BLOCK)
    data = parts.take("weight_packed", mxfp4.BYTES, outputs, blocks * mxfp4.BLOCK // 2)
    exponents = parts.take("weight_scale", mxfp4.BYTES, outputs, blocks)
    return mxfp4.Mxfp4Weight(parts.weight, data, exponents, (outputs, 2 * size), transposed=True)
