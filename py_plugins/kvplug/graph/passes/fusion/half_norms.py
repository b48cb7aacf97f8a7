"""Dropping the casts around a norm in a 16-bit model, where that changes no precision.

An export casts a norm's rows to float32, norms them with float32 weights, and casts the result back. The CUDA
provider's 16-bit norms do the same inside one kernel, but take 16-bit weights. So the casts go only if the weights are
exact in 16 bits, as those of a 16-bit checkpoint are.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from kvplug.dtypes import Array
from kvplug.graph.passes.fusion.moves import bypass
from kvplug.graph.passes.fusion.norms import NORMS, is_plain_norm
from kvplug.graph.passes.fusion.patterns import Expr, find
from kvplug.graph.toolkit import HALF_TYPES, RESHAPES, Builder


def drop_casts_around_norms(op: Builder, weights_folder: Path | None) -> None:
    for norm in find(op.graph, *NORMS):
        rows, *weights = norm.inputs
        if not (rows.kind == "Cast" and rows.is_float and is_plain_norm(norm)):
            continue
        source = rows.inputs[0].value
        *results, cast = _path_through_reshapes(norm)
        is_cast_back = cast.kind == "Cast" and cast.value.dtype == source.dtype and not cast.value.is_graph_output()
        if source.dtype not in HALF_TYPES or not is_cast_back:
            continue
        if all(_is_exact(weight.value, source.dtype, weights_folder) for weight in weights):
            norm.node.replace_input_with(0, source)
            for index, weight in enumerate(weights, 1):
                # Early, since the norm may move up to the sum before it.
                with op.after(weight.value):
                    norm.node.replace_input_with(index, op.cast(weight.value, source.dtype))
            for result in results:
                result.value.type = ir.TensorType(source.dtype)
            bypass(op.graph, cast, results[-1])


def _path_through_reshapes(start: Expr) -> list[Expr]:
    """Follow a value through reshapes to the next other node, for as long as nothing else reads it."""
    path = [start]
    while len(path) == 1 or path[-1].kind in RESHAPES:
        value = path[-1].value
        if value.is_graph_output() or len(value.uses()) != 1:
            break
        path.append(Expr(value.consumers()[0].outputs[0]))
    return path


def _is_exact(weight: ir.Value, dtype: ir.DataType, folder: Path | None) -> bool:
    """Return whether a float32 weight is known to keep its value in `dtype`."""
    values = _read(weight.const_value, folder) if weight.const_value is not None else None
    with np.errstate(over="ignore"):
        return values is not None and np.array_equal(values.astype(dtype.numpy()).astype(np.float32), values)


def _read(tensor: ir.TensorProtocol, folder: Path | None) -> Array | None:
    """Read a float32 weight, or return None. ONNX Runtime reports a file that is missing, short or out of bounds.

    onnx_ir's reader is not used, because it refuses the links of Hugging Face's cache.
    """
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    location = Path(tensor.location)
    if folder is None or location.is_absolute() or ".." in location.parts or not (folder / location).is_file():
        return None
    try:
        values = np.fromfile(folder / location, "<f4", tensor.size, offset=tensor.offset or 0)
    except (OSError, ValueError):
        return None
    return values if values.size == tensor.size else None
