"""Counting what a session does in one run, from ONNX Runtime's profile."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from kvplug.ort.binding import run_in_place
from kvplug.ort.session import quiet_options


class Work(NamedTuple):
    products: int  # multiply-adds in matrix products. A fused MLP or layer counts as one product.
    routed: int  # those of them in which each row takes its own expert
    largest: int  # elements in the largest tensor that a standard node makes


def work_of(open_session, feed, scratch):
    """`open_session` takes the options."""
    options = quiet_options(1)
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = open_session(options)
    run_in_place(session, feed)
    products = routed = largest = 0
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time") and (op := event["args"]["op_name"]) != "ReshapeAndCache":
            inputs, outputs = (
                [shape for tensor in event["args"][side] for shape in tensor.values()]
                for side in ("input_type_shape", "output_type_shape")
            )
            largest = max([largest, *map(math.prod, outputs)])
            if op.endswith(("MatMul", "Gemm", "Linear", "GatedMLP", "DecoderLayer")):
                count = math.prod(outputs[0]) * inputs[0][-1]
                products += count
                routed += count if op == "RoutedLinear" else 0
    return Work(products, routed, largest)
