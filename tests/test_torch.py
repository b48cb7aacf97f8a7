"""`kvplug.torch`: the ops in a module of one's own, in eager mode and exported."""

import numpy as np
import pytest
import torch

import kvplug
import kvplug.torch as ops
from kvplug import KvplugError
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16
from kvplug.ort.binding import run_bound
from kvplug.testing import inputs as make
from kvplug.testing.backends import reference
from kvplug.testing.judge import assert_close, assert_same
from kvplug.testing.recurrent_cases import conv_inputs, linear_inputs
from support.device import finished, python


def tensor(array):
    return torch.from_numpy(array.view(f"i{array.itemsize}").copy()).view(getattr(torch, array.dtype.name))


def tensors(arrays):
    return {name: tensor(array) for name, array in arrays.items()}


def arrays(outputs, like):
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    assert [str(output.dtype) for output in outputs] == [f"torch.{array.dtype}" for array in like]
    return [output.cpu().float().numpy().astype(array.dtype) for output, array in zip(outputs, like, strict=True)]


CALLS = {
    "ReshapeAndCache": (ops.reshape_and_cache, make.write_inputs(dtype=BFLOAT16, cache=FLOAT8), {"k_scales": [2]}),
    "XQAAttention": (ops.xqa_attention, make.attention_inputs([30, 9], [1, 9], tree_words=1), {"scale": 1}),
    "MLAPrefill": (ops.mla_prefill, make.mla_prefill_inputs([20, 3], offsets=[5, 0]), {"return_lse": True}),
    "MLADecode": (ops.mla_decode, make.mla_decode_inputs([20, 3]), {"latent_size": 32, "scale": 0.2, "window": None}),
    "MergeAttention": (ops.merge_attention, make.merge_inputs(FLOAT16), {}),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", id="gpu")])
@pytest.mark.parametrize("op", CALLS)
def test_eager_calls_equal_the_reference(op, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch cannot use a GPU")
    function, inputs, attributes = CALLS[op]
    expected = reference(op, inputs, **attributes)
    outputs = function(**{name: x.to(device) for name, x in tensors(inputs).items()}, **attributes)
    (assert_same if op == "ReshapeAndCache" else assert_close)(arrays(outputs, expected), expected)


@pytest.mark.fast
def test_a_cache_is_written_in_place_and_other_tensors_may_be_views():
    cache, rows = torch.zeros(2, 4, 1, 3), torch.arange(6.0, requires_grad=True).view(3, 1, 2).permute(2, 1, 0)
    assert ops.reshape_and_cache(rows, cache, torch.tensor([5, 0], dtype=torch.int32)) is cache
    assert cache.view(8, 3)[[5, 0]].tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda x: {"seq_lens": x["seq_lens"].long()}, "seq_lens is torch.int64, which no op takes"),
        (lambda x: {"seq_lens": [30, 9]}, "seq_lens is a list, not a tensor"),
        (lambda x: {"seq_lens": x["seq_lens"] * 9}, r"seq_lens\[0\] is 270"),
        (lambda x: {"key_cache": None}, "key_cache is missing"),
        (lambda x: {"key_cache": x["key_cache"].mT.contiguous().mT}, "key_cache has strides .* must be contiguous"),
        (lambda x: {"query": x["query"].to("meta")}, "query is on meta and cu_seqlens_q is on cpu"),
        (lambda x: {"windw": 3}, "there is no attribute windw"),
    ],
)
def test_bad_input_is_named(change, words):
    inputs = tensors(make.attention_inputs([30, 9]))
    with pytest.raises(KvplugError, match=f"XQAAttention: {words}"):
        ops.xqa_attention(**inputs | change(inputs))


class Layer(torch.nn.Module):
    def __init__(self, forgetful=False):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.forgetful = torch.nn.Linear(8, 8 * 32), forgetful

    def forward(self, hidden, slots, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q):
        query, key, value = self.qkv(hidden).view(-1, 8, 32).split([4, 2, 2], dim=1)
        written = ops.reshape_and_cache(key, key_cache, slots, value, value_cache)
        caches = (key_cache, value_cache) if self.forgetful else written
        output = ops.xqa_attention(query, *caches, block_table, seq_lens, cu_seqlens_q, window=9, sinks=[0, 1, 2, 3])
        return output, *written


def step(lengths, counts):
    inputs = make.attention_inputs(lengths, counts)
    places = [(b, p) for b, (n, m) in enumerate(zip(lengths, counts, strict=True)) for p in range(n - m, n)]
    slots = make.ints([inputs["block_table"][b, p // 16] * 16 + p % 16 for b, p in places])
    return {"hidden": inputs.pop("query")[:, 0, :8].copy(), "slots": slots, **inputs}


def exported(layer):
    free = torch.export.Dim.DYNAMIC
    shapes = {name: {0: free} for name in step([1], [1])} | {"block_table": {0: free, 1: free}}
    example = tuple(tensors(step([40, 9], [3, 4])).values())
    return torch.onnx.export(layer.eval(), example, dynamic_shapes=shapes, output_names=["y", "k", "v"], verbose=False)


def test_an_exported_module_equals_its_eager_self_at_other_sizes():
    session = kvplug.ort.create_session(exported(Layer()).model_proto.SerializeToString())
    inputs = step([70, 5, 20], [1, 5, 11])
    eager = Layer()(**tensors(inputs))
    outputs = run_bound(session, inputs, {"k": inputs["key_cache"], "v": inputs["value_cache"]})
    assert np.isfinite(outputs["y"]).all()
    for got, want in zip(outputs.values(), eager, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_attending_over_a_cache_from_before_its_write_is_not_exported():
    with pytest.raises(torch.onnx.OnnxExporterError, match="key_cache is from before a write"):
        exported(Layer(forgetful=True))


@pytest.mark.parametrize(
    "op, function, inputs, attributes",
    [
        ("CausalConv1d", ops.causal_conv1d, conv_inputs(counts=[1, 20]), {"silu": True}),
        ("GatedLinearAttention", ops.gated_linear_attention, linear_inputs(counts=[1, 20]), {"l2_norm": True}),
    ],
    ids=["CausalConv1d", "GatedLinearAttention"],
)
def test_a_pool_of_states_is_written_in_place(op, function, inputs, attributes):
    inputs = inputs | {"state": np.nan_to_num(inputs["state"])}
    given = tensors(inputs)
    outputs = function(**given, **attributes)
    assert outputs[1] is given["state"]
    expected = reference(op, inputs, **attributes)
    assert_close(arrays(outputs, expected), expected)


class Stacked(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, rows, slots, caches):
        return [ops.reshape_and_cache(rows, caches[layer], slots) for layer in self.layers]


WRITE = (torch.ones(2, 1, 3), torch.tensor([5, 0], dtype=torch.int32), torch.zeros(2, 2, 4, 1, 3))


def test_caches_in_one_tensor_are_told_apart():
    torch.export.export(Stacked([0, 1]), WRITE)
    with pytest.raises(KvplugError, match="key_cache is from before a write"):
        torch.export.export(Stacked([1, 1]), WRITE)
    rows, slots, caches = WRITE
    with pytest.raises(KvplugError, match="key_cache and value_cache are the same memory"):
        ops.reshape_and_cache(rows, caches[1], slots, rows, caches[1])


def test_a_cache_that_is_no_input_is_not_exported():
    cache = torch.zeros(2, 4, 1, 3)

    class Keeper(torch.nn.Module):
        def forward(self, rows, slots):
            return ops.reshape_and_cache(rows, cache, slots)

    with pytest.raises(KvplugError, match="key_cache would be exported as a constant"):
        torch.export.export(Keeper(), WRITE[:2])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused():
    with pytest.raises(KvplugError, match="TorchScript cannot trace it"):
        torch.jit.trace(Stacked([0]), WRITE)


def test_a_compiled_module_runs_the_ops_eagerly():
    inputs = step([20], [3])
    compiled = torch.compile(Layer(), backend="eager")
    torch.testing.assert_close(compiled(**tensors(inputs))[0], Layer()(**tensors(inputs))[0])


def test_without_torch_the_import_names_the_extra():
    _, error = finished(python("import kvplug.torch", without=("torch",), driver=False), status=1)
    assert "kvplug.torch needs torch" in error
