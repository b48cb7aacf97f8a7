"""AWQ, as AutoAWQ writes it for its GEMM kernel.

qweight  int32 [inputs, outputs / 8], each word holding outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight
qzeros   int32 [groups, outputs / 8], likewise
scales   [groups, outputs]
"""

from kvplug.dtypes import Array
from kvplug_export.hf.checkpoint.lazy import LazyTensor, RefusalError, Tensors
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
from kvplug_export.hf.checkpoint.schemes.weight import QuantisedWeight
from kvplug_export.io.checkpoint_files import Fields
from kvplug_export.quantisation.matrix import INT4

FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
BITS = 4
PER_WORD = 8


class Awq(Scheme):
    def __init__(self, settings: Fields) -> None:
        refuse_settings(settings, "rotation", "adapter")
        one_of("AWQ version", setting(settings, ("checkpoint_format", "version", "format"), "gemm"), ("gemm",))
        one_of("number of bits", setting(settings, ("bits", "w_bit"), BITS), (BITS,))
        if settings.get("backend") == "llm-awq":
            raise RefusalError(f"it is packed for llm-awq, and kvplug reads AutoAWQ's gemm. {REMEDY}")
        self._group_size = setting(settings, ("group_size", "q_group_size"), 128)

    def unpack(self, parts: Parts) -> Tensors:
        if parts.has("qweight"):
            return {parts.weight: AwqWeight(parts, self._group_size)}
        if parts.has("scales"):
            raise RefusalError(f"it has {parts.prefix}scales with no qweight, which kvplug does not apply. {REMEDY}")
        return {}


class AwqWeight(QuantisedWeight):
    def __init__(self, parts: Parts, declared_group_size: int) -> None:
        inputs, words = parts.sizes("qweight", axes=2)
        block_size = group_size(declared_group_size, inputs)
        super().__init__(parts.weight, (words * PER_WORD, inputs), INT4, block_size)
        blocks = ceil_div(inputs, block_size)
        self._words = parts.take("qweight", PACKED, inputs, words)
        self._scales = parts.take("scales", SCALE_TYPES, blocks, self.outputs)
        self._zeros = parts.take("qzeros", PACKED, blocks, words)

    def values(self, outputs: slice) -> Array:
        return self._by_output(self._words, outputs)

    def scales(self, outputs: slice) -> Array:
        return as_array(self._scales.read()).reshape(-1, self.outputs).T[outputs]

    def zero_points(self, outputs: slice) -> Array:
        return self._by_output(self._zeros, outputs)

    def _by_output(self, packed: LazyTensor, outputs: slice) -> Array:
        columns, wanted = covering(outputs, self.outputs, BITS)
        words = as_array(packed.read()).reshape(-1, self.outputs // PER_WORD)[:, columns]
        fields = unpack(words, BITS).reshape(*words.shape, PER_WORD)[..., FIELD_OF_OUTPUT]
        return centred(fields.reshape(len(words), -1)[:, wanted], BITS).T
