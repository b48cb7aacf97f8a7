"""AWQ, as AutoAWQ writes it for its GEMM kernel.

qweight  int32 [inputs, outputs / 8], each word holding outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight
qzeros   int32 [groups, outputs / 8], likewise
scales   [groups, outputs]
"""

from kvplug.dtypes import Array
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors
from kvplug_export.hf.checkpoint.schemes.packing import as_array, centred, unpack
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
from kvplug_export.hf.checkpoint.schemes.weight import INT4, QuantisedWeight
from kvplug_export.io.checkpoint_files import Fields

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
        self._blocks = ceil_div(inputs, block_size)
        self._words = parts.take("qweight", PACKED, inputs, words)
        self._scales = parts.take("scales", SCALE_TYPES, self._blocks, self.outputs)
        self._zeros = parts.take("qzeros", PACKED, self._blocks, words)
        self.stored_bytes = self._words.stored_bytes + self._scales.stored_bytes + self._zeros.stored_bytes

    def values(self, outputs: slice) -> Array:
        start, stop, _ = outputs.indices(self.outputs)
        words = as_array(self._words.read())[:, start // PER_WORD : ceil_div(stop, PER_WORD)]
        return _by_output(words)[start % PER_WORD :][: stop - start]

    def scales(self, outputs: slice) -> Array:
        return as_array(self._scales.read()).reshape(self._blocks, -1).T[outputs]

    def zero_points(self) -> Array:
        return _by_output(as_array(self._zeros.read()).reshape(self._blocks, -1))


def _by_output(words: Array) -> Array:
    """Unpack the columns of `words` into one row for each output."""
    rows, count = words.shape
    fields = unpack(words, BITS).reshape(rows, count, PER_WORD)[..., FIELD_OF_OUTPUT]
    return centred(fields.reshape(rows, count * PER_WORD), BITS).T
