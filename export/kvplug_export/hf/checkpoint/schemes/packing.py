"""Stored tensors as NumPy arrays, and the integers that are packed into them."""

import numpy as np
import torch

from kvplug.dtypes import BFLOAT16, FLOAT8, Array

# NumPy's types for those that torch does not convert, with integers of their size.
EXTENDED_TYPES = {torch.bfloat16: (BFLOAT16, torch.int16), torch.float8_e4m3fn: (FLOAT8, torch.int8)}


def as_array(tensor: torch.Tensor) -> Array:
    """Return a view of the tensor's memory."""
    if tensor.dtype not in EXTENDED_TYPES:
        return tensor.numpy()
    dtype, integers = EXTENDED_TYPES[tensor.dtype]
    return tensor.view(integers).numpy().view(dtype)


def unpack(words: Array, bits: int) -> Array:
    """Split the last axis into unsigned fields of `bits` bits, lowest first. A field may span two words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    rows = data.shape[:-1]
    if 8 % bits == 0:
        fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(*rows, data.shape[-1] * 8 // bits)
    count = data.shape[-1] * 8 // bits
    stream = np.unpackbits(data, axis=-1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(*rows, count, bits), axis=-1, bitorder="little")[..., 0]


def centred(fields: Array, bits: int) -> Array:
    """Return unsigned fields as int8, less the middle of their range."""
    return (fields - np.uint8(2 ** (bits - 1))).view(np.int8)


def covering(fields: slice, count: int, bits: int) -> tuple[slice, slice]:
    """Return the 32-bit words that hold a range of `count` fields, and the place of that range among their fields."""
    start, stop, _ = fields.indices(count)
    # 32 fields always fill a whole number of words.
    first, skipped = divmod(start, 32)
    return slice(first * bits, (stop + 31) // 32 * bits), slice(skipped, skipped + stop - start)
