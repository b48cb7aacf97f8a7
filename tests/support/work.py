"""Counting what a session does in one run, from ONNX Runtime's profile."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from kvplug.ort.binding import run_in_place
from kvplug.ort.session import quiet_options


class Work(NamedTuple):
    products: int  # multiply-adds in standard matrix products
    largest: int  # elements in the largest tensor that a standard node makes


def work_of(open_session, feed, scratch):
    """`open_session` takes the options."""
    options = quiet_options(1)
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = open_session(options)
    run_in_place(session, feed)
    products, largest = 0, 0
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time") and (op := event["args"]["op_name"]) != "ReshapeAndCache":
            inputs, outputs = (
                [shape for tensor in event["args"][side] for shape in tensor.values()]
                for side in ("input_type_shape", "output_type_shape")
            )
            largest = max([largest, *map(math.prod, outputs)])
            if op.endswith(("MatMul", "Gemm")):
                products += math.prod(outputs[0]) * inputs[0][-1]
    return Work(products, largest)
