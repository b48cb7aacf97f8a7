"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it.

qweight  int32 [inputs * bits / 32, outputs], packed along the inputs
qzeros   int32 [groups, outputs * bits / 32], packed along the outputs. Version 1 stores each less one.
scales   [groups, outputs]
g_idx    [inputs], the group of each input
"""

import re

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from kvplug.dtypes import Array
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors
from kvplug_export.hf.checkpoint.schemes.packing import as_array, centred, covering, unpack
from kvplug_export.hf.checkpoint.schemes.scheme import (
    PACKED,
    REMEDY,
    SCALE_TYPES,
    Parts,
    Scheme,
    ceil_div,
    group_size,
    one_of,
    refuse_settings,
    setting,
)
from kvplug_export.hf.checkpoint.schemes.weight import QuantisedWeight, integer_type
from kvplug_export.io.checkpoint_files import Fields, section


class Gptq(Scheme):
    def __init__(self, settings: Fields) -> None:
        refuse_settings(settings, "is_marlin_format", "rotation", "adapter")
        self._settings = settings
        self._bits(settings)
        form = setting(settings, ("checkpoint_format", "format"), "gptq")
        self.is_version_1 = one_of("GPTQ format", form, ("gptq", "gptq_v2")) == "gptq"
        self.is_by_gptqmodel = "gptqmodel" in str(section(settings, "meta").get("quantizer"))

    def unpack(self, parts: Parts) -> Tensors:
        if not parts.has("qweight"):
            return {}
        settings = self._settings | self._overrides(parts.module)
        weight = GptqWeight(self, parts, self._bits(settings), settings)
        if isinstance(parts.names.module(parts.weight), Conv1D):
            weight.take_inputs_first()
        return {parts.weight: weight}

    def _overrides(self, module: str) -> Fields:
        """Return GPTQModel's settings for one module. A pattern that starts with `-:` is of unquantised ones."""
        dynamic = section(self._settings, "dynamic")
        matching = (pattern for pattern in dynamic if re.match(pattern.removeprefix("+:"), module))
        return section(dynamic, next(matching, ""))

    @staticmethod
    def _bits(settings: Fields) -> int:
        return int(one_of("number of bits", setting(settings, ("bits", "wbits")), (2, 3, 4, 8)))


class GptqWeight(QuantisedWeight):
    def __init__(self, scheme: Gptq, parts: Parts, bits: int, settings: Fields) -> None:
        words, outputs = parts.sizes("qweight", axes=2)
        has_groups = parts.has("g_idx") or settings.get("desc_act")
        inputs = parts.sizes("g_idx", axes=1)[0] if has_groups else words * 32 // bits
        block_size = group_size(setting(settings, ("group_size",), -1), inputs)
        super().__init__(parts.weight, (outputs, inputs), integer_type(bits), block_size)
        blocks = ceil_div(inputs, block_size)
        self._scheme = scheme
        self._bits = bits
        self._is_symmetric = settings.get("sym") is True
        self._words = parts.take("qweight", PACKED, ceil_div(inputs * bits, 32), outputs)
        self._scales = parts.take("scales", SCALE_TYPES, blocks, outputs)
        self._zeros = parts.take("qzeros", PACKED, blocks, ceil_div(outputs * bits, 32))
        if has_groups:
            self.groups = parts.take("g_idx", (torch.int32, torch.int64), inputs)

    def values(self, outputs: slice) -> Array:
        words = as_array(self._words.read()).T[outputs]
        return centred(unpack(words, self._bits)[:, : self.inputs], self._bits)

    def scales(self, outputs: slice) -> Array:
        return as_array(self._scales.read()).reshape(-1, self.outputs).T[outputs]

    def zero_points(self, outputs: slice) -> Array:
        columns, wanted = covering(outputs, self.outputs, self._bits)
        words = as_array(self._zeros.read()).reshape(-1, ceil_div(self.outputs * self._bits, 32))[:, columns]
        fields = self._plus_one(words, wanted) if self._scheme.is_version_1 else unpack(words, self._bits)[:, wanted]
        zero_points = centred(fields, self._bits).T
        if self._is_symmetric and zero_points.any():
            raise RefusalError(
                f"it is declared symmetric, but the zero points of {self.name} are not in the middle. "
                "Correct sym or checkpoint_format (gptq or gptq_v2) in its quantisation settings."
            )
        return zero_points

    def _plus_one(self, words: Array, wanted: slice) -> Array:
        """Undo version 1's subtraction. The tools differ in what it makes of a zero point of 0."""
        largest = 2**self._bits - 1
        if self._scheme.is_by_gptqmodel and self._bits != 3:
            # It subtracts from whole words, so a field of 0 borrows from the next.
            return unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // largest), self._bits)[:, wanted]
        fields = unpack(words, self._bits)[:, wanted]
        if not self._scheme.is_by_gptqmodel and (fields == largest).any():
            raise RefusalError(
                f"{self.name} has a zero point of 0, which version 1 of GPTQ's format cannot hold: AutoGPTQ "
                f"overwrites the zero points beside it. {REMEDY}"
            )
        return (fields + np.uint8(1)) & np.uint8(largest)
