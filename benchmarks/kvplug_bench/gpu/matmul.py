"""Products with stored weights, dense and by experts, in a CUDA graph that goes through copies of the weights."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from kvplug.cuda.memory import DeviceView, empty, uploaded
from kvplug.cuda.run import run_op, workspace_bytes
from kvplug.dtypes import BFLOAT16, FLOAT8, INT8, Array, DType
from kvplug.ops.fused.expert_matmul import EXPERT_MATMUL
from kvplug.ops.fused.matrices import INT4
from kvplug.ops.fused.weight_matmul import WEIGHT_MATMUL
from kvplug.testing.judge import assert_close
from kvplug.testing.layer_cases import fused_reference
from kvplug.testing.matmul_cases import Arguments, matmul_arguments
from kvplug_bench.gpu.ours import captured, repeated, rotation
from kvplug_bench.harness import Implementation

CHECKED_TOKENS = 4


@dataclass(frozen=True)
class MatmulWorkload:
    """bfloat16 rows by one matrix, or by `top_k` of a stack whose matrices are equal."""

    tokens: int
    inputs: int
    outputs: int
    weight: DType
    experts: int = 1
    top_k: int = 1

    @property
    def title(self) -> str:
        kind = f"experts {self.top_k} of {self.experts}" if self.experts > 1 else "matmul"
        return f"{kind} {self.inputs} x {self.outputs} {self.weight}, {self.tokens} tokens"

    @cached_property
    def arguments(self) -> Arguments:
        """Those of a WeightMatMul with one of the matrices."""
        form: dict[str, Any] = {"dtype": BFLOAT16, "scale": BFLOAT16, "block_size": 0 if self.weight == FLOAT8 else 32}
        return matmul_arguments(self.tokens, self.inputs, [self.outputs], [self.weight], **form)

    @cached_property
    def chosen(self) -> Array:
        ranks = np.random.default_rng(0).random((self.tokens, self.experts)).argsort()
        return np.ascontiguousarray(ranks[:, : self.top_k], np.int64)

    @property
    def busy_experts(self) -> int:
        return len(np.unique(self.chosen))

    @property
    def moved_bytes(self) -> int:
        rows, *parts = self.arguments[0].values()
        output_bytes = self.chosen.size * self.outputs * rows.itemsize
        return int(self.busy_experts * sum(part.nbytes for part in parts) + rows.nbytes + output_bytes)

    @property
    def flops(self) -> int:
        return 2 * self.chosen.size * self.inputs * self.outputs

    def check(self, output: Array) -> None:
        arrays, attributes = self.arguments
        (expected,) = fused_reference(
            "WeightMatMul", arrays | {"input": arrays["input"][:CHECKED_TOKENS]}, **attributes
        )
        for choice in output.reshape(self.tokens, self.top_k, -1)[:CHECKED_TOKENS].swapaxes(0, 1):
            assert_close([choice], [expected])


def matmul_workloads() -> list[MatmulWorkload]:
    """Return the down projection of an 8B model, and the first product of DeepSeek-V2-Lite's experts."""
    steps = list(product((INT4, FLOAT8, BFLOAT16), (1, 64, 2048)))
    dense = [MatmulWorkload(tokens, 14336, 4096, weight) for weight, tokens in steps]
    return dense + [MatmulWorkload(tokens, 2048, 2816, weight, experts=64, top_k=6) for weight, tokens in steps]


def ours(work: MatmulWorkload, copies: int) -> Implementation:
    rows, *parts = work.arguments[0].values()
    attributes = dict(work.arguments[1])
    if work.experts > 1:
        op = EXPERT_MATMUL
        first = [uploaded(rows[:, None]), uploaded(work.chosen)]
        output = empty((work.tokens, work.top_k, work.outputs), BFLOAT16)
        del attributes["transposed"]
        attributes["num_experts"] = work.experts
    else:
        op = WEIGHT_MATMUL
        first = [uploaded(rows)]
        output = empty((work.tokens, work.outputs), BFLOAT16)
    inputs: list[list[DeviceView]] = [
        [*first, *(repeated(part, work.experts) for part in parts)] for _ in range(copies)
    ]
    workspace = empty((workspace_bytes(op, inputs[0], attributes),), INT8)
    steps = [partial(run_op, op, each, [output], attributes, workspace=workspace) for each in inputs]
    return captured(steps, output.download)


def cublas(work: MatmulWorkload, copies: int) -> Implementation:
    """Return torch's bfloat16 product of the same size. Its rows come sorted, in equal groups, so it routes nothing."""
    import torch

    groups = work.busy_experts
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    rows = random(groups, work.chosen.size // groups, work.inputs)
    stacks = [random(groups, work.inputs, work.outputs) for _ in range(copies)]
    torch.bmm(rows, stacks[0])  # loads and plans, which a capture must not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in rotation(copies):
            torch.bmm(rows, stacks[copy])
    return Implementation(graph.replay, lambda: (rows, stacks), len(rotation(copies)))
