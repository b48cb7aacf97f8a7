"""A lazy weight gives what the tensor that it stands for would, and reads little at a time."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch.nn import functional

from kvplug import KvplugError
from kvplug.graph.toolkit import FLOAT, Builder, matmul_weight, tensor_of
from kvplug_export.hf.checkpoint import LazyTensor, QuantisedLayout
from kvplug_export.hf.streaming.lazy_weight import LazyWeight, as_weight
from kvplug_export.hf.streaming.placeholders import MosaicTensor
from kvplug_export.hf.streaming.stored_forms import use_stored_forms
from kvplug_export.io.chunks import CHUNK_SIZE
from kvplug_export.quantisation.matrix import INT4, QuantisedMatrix

pytestmark = pytest.mark.fast


class Watched(LazyTensor):
    def __init__(self, *shape, dtype=torch.bfloat16, seed=0):
        self.tensor = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
        self.shape = shape
        self.dtype = dtype
        self.reads = []

    def read(self, rows=slice(None)):
        self.reads.append(self.tensor[rows].numel())
        return self.tensor[rows]


ARRANGEMENTS = {
    "merged experts": lambda a, b: torch.cat([torch.stack([a, b, a]), torch.stack([b, b, a])], dim=1).mT,
    "one expert": lambda a, b: torch.stack([a, b], dim=1).permute(1, 2, 0)[torch.tensor(1)],
    "across a join": lambda a, b: torch.cat([a, b], dim=-1)[1:-2, 5:11].T.contiguous(),
    "chunks": lambda a, b: torch.cat([a, b]).chunk(5)[1],
    "split": lambda a, b: torch.cat([a, b]).split([2, 7, 3])[1][None].unbind(0)[0],
    "squeezed": lambda a, b: torch.stack([a, b]).chunk(2)[1].squeeze(0)[:, None],
    "interleaved": lambda a, b: torch.cat([a, b]).reshape(2, 6, 8).transpose(0, 1).reshape(12, 8),
    "strided": lambda a, b: torch.cat([a, b])[1::2, ::3],
    "rounded": lambda a, b: torch.cat([a.half().float(), b]).T,
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rearranging_reads_nothing_and_equals_torch(arrange, dtype):
    stored = [Watched(6, 8, dtype=dtype, seed=seed) for seed in range(2)]
    lazy = arrange(*(as_weight(each, torch.float32) for each in stored))
    assert isinstance(lazy, LazyWeight)
    assert not any(each.reads for each in stored)
    expected = arrange(*(each.tensor.float() for each in stored))
    assert torch.equal(lazy.read(), expected)
    # The type in which it would be stored loses nothing.
    assert np.array_equal(MosaicTensor(lazy.mosaic, lazy.mosaic.dtype).numpy().astype(np.float32), expected)


def test_a_large_weight_is_used_a_chunk_at_a_time():
    stored = Watched(CHUNK_SIZE // 64 + 100, 64)
    lazy = as_weight(stored, torch.float32)
    real = stored.tensor.float()
    rows = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(1))
    tokens = torch.tensor([[len(real) - 1, 0, CHUNK_SIZE // 64, 7]])
    for compute in (
        lambda weight: functional.linear(rows[:, -3:], weight),
        lambda weight: functional.linear(rows[0], weight, real[:, 0]),
        lambda weight: functional.embedding(tokens, weight),
    ):
        torch.testing.assert_close(compute(lazy), compute(real))
    assert torch.equal(lazy, lazy.clone())
    assert not torch.equal(lazy, torch.cat([lazy[:-1], lazy[:1]]))
    assert np.array_equal(MosaicTensor(lazy.T.mosaic, torch.float32).numpy(), real.T)
    assert max(stored.reads) == CHUNK_SIZE


def test_what_torch_would_refuse_or_lose_is_refused():
    lazy = as_weight(Watched(6, 8), torch.float32)
    with pytest.raises(KvplugError, match="changes a weight in place"):
        lazy.mul_(2)
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([6]), lazy)
    with pytest.raises(ValueError, match="cannot be joined"):
        torch.cat([lazy, lazy.T])


class Quantised(LazyTensor):
    """A Linear's weight, `[6, 10]`, in int4 with zero points and a short last block."""

    shape = (6, 10)
    dtype = torch.float32

    def __init__(self, seed, order=None):
        random = np.random.default_rng(seed)
        values, zero_points = (random.integers(-8, 8, (rows, 6)).astype(INT4) for rows in (10, 3))
        self.matrix = QuantisedMatrix(values, random.random((3, 6)).astype(np.float16), 4, zero_points, order)

    @property
    def layout(self):
        return QuantisedLayout(INT4, np.dtype(np.float16), 4, True, self.matrix.order is not None, transposed=True)

    def quantised(self, rows=slice(None)):
        whole = self.matrix
        return QuantisedMatrix(whole.values[:, rows], whole.scales[:, rows], 4, whole.zero_points[:, rows], whole.order)

    def read(self, rows=slice(None)):
        return torch.from_numpy(self.quantised(rows).dequantise().T)


def stored_form(lazy):
    graph = ir.Graph([ir.val("rows", FLOAT)], [], nodes=[], opset_imports={"": 21})
    op = Builder(graph)
    graph.outputs.append(op("MatMul", graph.inputs[0], op.initializer(MosaicTensor(lazy.mosaic, torch.float32))))
    use_stored_forms(ir.Model(graph, ir_version=10))
    return matmul_weight(graph[-1])


@pytest.mark.parametrize("name", ["merged experts", "one expert", "chunks"])
def test_whole_columns_stay_quantised(name):
    lazy = ARRANGEMENTS[name](*(as_weight(Quantised(seed), torch.float32) for seed in range(2)))
    lazy = lazy.T if name == "chunks" else lazy
    weight = stored_form(lazy)
    values, scales, zero_points = (tensor_of(part).numpy() for part in weight.parts)
    assert values.dtype == INT4
    assert np.array_equal(QuantisedMatrix(values, scales, weight.block_size, zero_points).dequantise(), lazy.read())


@pytest.mark.parametrize(
    "arrange, order",
    [
        (lambda a, b: torch.cat([a, b], dim=1).T, None),
        (lambda a, b: a[:, 1:].T, None),
        (lambda a, b: a, None),
        (lambda a, b: torch.cat([a, b]).T, np.arange(10)[::-1]),
    ],
    ids=["joined inputs", "cut inputs", "blocks along the outputs", "joined with an order"],
)
def test_any_other_arrangement_is_stored_as_exact_floats_with_a_warning(arrange, order):
    lazy = arrange(*(as_weight(Quantised(seed, order), torch.float32) for seed in range(2)))
    with pytest.warns(UserWarning, match="1 of the checkpoint's quantised weights"):
        weight = stored_form(lazy)
    assert np.array_equal(tensor_of(weight.data).numpy(), lazy.read())
