"""The packed-QKV layer, against dense attention."""

import tracemalloc

import numpy as np
import pytest

from kvplug import KvplugError
from kvplug.cuda import driver
from kvplug.cuda.graphs import Graph, Stream
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, real_values, stored_values
from kvplug.layers.packed_qkv import PackedQKVAttention
from support.device import Foreign

HEADS, KV_HEADS, SIZE, BATCH, MAX_LEN = 4, 2, 64, 3, 50
WIDTH = (HEADS + 2 * KV_HEADS) * SIZE
TOLERANCE = {FLOAT32: 1e-5, FLOAT16: 3e-3, BFLOAT16: 2e-2}


def projection(tokens, dtype=FLOAT16, seed=0):
    return np.random.default_rng(seed).standard_normal((BATCH, tokens, WIDTH), np.float32).astype(dtype)


def dense(qkv, kv_cache=None, k_scales=1.0, v_scales=1.0, scale=SIZE**-0.5, window=0, softcap=0, sinks=None):
    q, k, v = np.split(qkv.reshape(*qkv.shape[:2], -1, SIZE), [HEADS, HEADS + KV_HEADS], axis=2)
    k, v = (
        real_values(stored_values(rows, kv_cache or qkv.dtype, scales), scales).repeat(HEADS // KV_HEADS, axis=2)
        for rows, scales in ((k, k_scales), (v, v_scales))
    )
    scores = scale * np.einsum("bihd,bjhd->bhij", q.astype(np.float64), k)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    behind = np.subtract.outer(*[np.arange(qkv.shape[1])] * 2)
    weights = np.exp(scores) * ((behind >= 0) & (behind < (window or np.inf)))
    weights /= weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if sinks else 0)
    return np.einsum("bhij,bjhd->bihd", weights, v).reshape(*qkv.shape[:2], -1)


class User:
    """Calls a layer with its device's arrays."""

    def __init__(self, device, dtype=FLOAT16, **options):
        self.layer = PackedQKVAttention(HEADS, KV_HEADS, SIZE, dtype=dtype, device=device, **options)
        self.layer.initialize_kv_cache(BATCH, MAX_LEN)
        self.put, self.get = (np.array, np.array) if device == "cpu" else (Foreign, Foreign.get)

    def __call__(self, qkv, *position, **stream):
        out = self.put(np.full((*qkv.shape[:2], HEADS * SIZE), np.nan, qkv.dtype))
        given = self.put(np.ascontiguousarray(qkv))
        (self.layer.decode if position else self.layer.prefill)(given, out, *position, **stream)
        return self.get(out)


def assert_close(found, expected):
    assert np.abs(found.astype(np.float64) - expected).max() <= TOLERANCE[found.dtype] * np.abs(expected).max()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with driver.on_device(request.getfixturevalue("emulated").ordinal):
            yield "cuda"


@pytest.mark.parametrize(
    "dtype, options",
    [
        (FLOAT32, {}),
        (FLOAT16, {"scale": 0.3, "window": 9, "softcap": 4.0, "sinks": [0.0, 1.0, -2.0, 3.0]}),
        (FLOAT32, {"kv_cache": INT8, "k_scales": [0.03, 0.04], "v_scales": 0.05}),
        pytest.param(BFLOAT16, {"kv_cache": FLOAT8, "k_scales": 0.5}, marks=pytest.mark.exhaustive),
    ],
    ids=["plain", "options", "int8", "fp8"],
)
def test_chunks_and_decodes_equal_dense_attention(device, dtype, options):
    user, qkv = User(device, dtype, **options), projection(MAX_LEN, dtype)
    parts = [user(qkv[:, :44]), user(qkv[:, 44:44]), user(qkv[:, 44:46])]
    parts += [user(qkv[:, i : i + 1], i) for i in range(46, MAX_LEN)]
    assert user.layer.fill == MAX_LEN
    assert_close(np.concatenate(parts, axis=1), dense(qkv, **options))


def test_what_is_rewound_is_forgotten_and_the_rest_reused(device):
    user, qkv = User(device), projection(8)
    expected, spoilt = dense(qkv), np.full((BATCH, 2, WIDTH), np.nan, FLOAT16)
    user(qkv[:, :2])
    user(spoilt)
    assert [user.layer.rewind_kv_cache(position) for position in (5, -1, 4)] == [False, False, True]
    assert user.layer.fill == 4
    assert user.layer.rewind_kv_cache(2)
    assert_close(user(qkv[:, 2:4]), expected[:, 2:4])
    user(spoilt)
    assert_close(user(qkv[:, 4:5], 4), expected[:, 4:5])
    assert user.layer.fill == 5
    user.layer.reset_kv_cache()
    assert_close(user(qkv[:, 6:]), dense(qkv[:, 6:]))


def test_a_refused_call_changes_nothing(device):
    user, qkv = User(device), projection(3)
    user(qkv[:, :2])
    layer, token, blank = user.layer, projection(1, seed=1), np.zeros((BATCH, 1, HEADS * SIZE), FLOAT16)
    good, out = user.put(token), user.put(blank)
    if device == "cpu":
        read_only, strided = blank.copy(), np.zeros((BATCH, 1, 2 * WIDTH), FLOAT16)[..., ::2]
        read_only.flags.writeable = False
        inside = good.reshape(-1)[: blank.size].reshape(blank.shape)
        misaligned = np.zeros(blank.nbytes + 1, np.uint8)[1:].view(FLOAT16).reshape(blank.shape)
    else:
        places = ((out.view.address, True), (good.view.address, False), (out.view.address + 2, False))
        read_only, inside, misaligned = (Foreign(blank, data=data) for data in places)
        strided = Foreign(token, strides=(4 * WIDTH, 4 * WIDTH, 4))
    long = user.put(projection(MAX_LEN - 1)), user.put(blank.repeat(MAX_LEN - 1, axis=1))
    for words, method, *arguments in [
        ("49 tokens at position 2 would pass max_len, 50", layer.prefill, *long),
        (r"must be float16 \[3, 1, 512\]", layer.decode, *long, 0),
        ("position is 3, but must be from 0 to the fill, 2", layer.decode, good, out, 3),
        ("position is -1", layer.decode, good, out, -1),
        ("must be an integer", layer.rewind_kv_cache, 1.0),
        ("qkv is float32", layer.decode, user.put(token.astype(FLOAT32)), out, 0),
        (r"qkv is float16 \[2, 1, 512\]", layer.prefill, user.put(token[:2]), out),
        (r"out is float16 \[3, 49, 256\]", layer.decode, good, long[1], 0),
        ("qkv is a list", layer.decode, [], out, 0),
        ("qkv has .* must be dense", layer.decode, strided, out, 0),
        ("out is read-only", layer.decode, good, read_only, 0),
        ("out overlaps qkv", layer.decode, good, inside, 0),
        ("must be aligned", layer.decode, good, misaligned, 0),
        ("already allocated", layer.initialize_kv_cache, BATCH, MAX_LEN),
    ]:
        with pytest.raises(KvplugError, match=words):
            method(*arguments)
    assert layer.fill == 2
    assert not user.get(out).any()
    assert_close(user(qkv[:, 2:], 2), dense(qkv)[:, 2:])


@pytest.mark.parametrize(
    "options, words",
    [
        ({"heads": 3}, "3 heads, which is not a multiple"),
        ({"head_size": 0}, "head_size is 0"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"dtype": "float16", "kv_cache": "float32"}, "under a float16"),
        ({"k_scales": 0.5}, "must be 1"),
        ({"window": -1}, "window holds -1"),
        ({"sinks": [1.0]}, "sinks has 1 values"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"threads": 0}, "threads is 0"),
    ],
)
def test_bad_options_are_refused_at_once(options, words):
    with pytest.raises(KvplugError, match=words):
        PackedQKVAttention(**{"heads": HEADS, "kv_heads": KV_HEADS, "head_size": SIZE} | options)


def test_the_cache_comes_first_and_must_fit():
    layer = PackedQKVAttention(HEADS, KV_HEADS, 1024)
    for sizes, words in [((0, 5), "batch is 0"), ((4, 2**30), "max_len is"), ((1, 2**30), "GiB")]:
        with pytest.raises(KvplugError, match=words):
            layer.initialize_kv_cache(*sizes)
    with pytest.raises(KvplugError, match="initialize_kv_cache"):
        layer.prefill(None, None)


def test_nothing_is_copied_on_the_cpu():
    layer, qkv, out = User("cpu").layer, projection(MAX_LEN), np.empty((BATCH, MAX_LEN, HEADS, SIZE), FLOAT16)
    tracemalloc.start()
    layer.prefill(qkv, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < qkv.nbytes * KV_HEADS * SIZE / WIDTH / 2  # half of the keys
    assert_close(out.reshape(BATCH, MAX_LEN, -1), dense(qkv))


def test_torch_tensors_on_the_cpu():
    torch = pytest.importorskip("torch")
    layer, qkv = User("cpu", torch.bfloat16).layer, projection(5, BFLOAT16)
    given, out = torch.from_numpy(qkv.astype(FLOAT32)).bfloat16(), torch.empty(BATCH, 5, HEADS * SIZE).bfloat16()
    with pytest.raises(KvplugError, match="must be dense"):
        layer.prefill(given[:, ::2], out)
    with pytest.raises(KvplugError, match="qkv cannot be exported"):
        layer.prefill(given.clone().requires_grad_(), out)
    layer.prefill(given[:, :0], out[:, :0])
    layer.prefill(given, out)
    assert_close(out.float().numpy().astype(BFLOAT16), dense(qkv))


def test_on_a_gpu_the_work_goes_on_the_stream_and_allocates_nothing(emulated, monkeypatch):
    with driver.on_device(emulated.ordinal):
        layer, qkv, stream, calls = User("cuda").layer, projection(1), Stream(), []
        given, out = Foreign(qkv), Foreign(np.zeros((BATCH, 1, HEADS * SIZE), FLOAT16))
        with pytest.raises(KvplugError, match="cannot be captured"):
            Graph(lambda captured: layer.decode(given, out, 0, stream=captured))
        with pytest.raises(KvplugError, match="qkv is not in a GPU's memory"):
            layer.decode(qkv, out, 0)
        driver.call("cuCtxSynchronize")
        monkeypatch.setattr(
            driver, "call", lambda name, *rest, call=driver.call: calls.append(name) or call(name, *rest)
        )
        layer.decode(given, out, 0, stream=stream.handle)
        assert not [name for name in calls if name == "cuMemAlloc" or "Synchronize" in name or "DtoD" in name]
        assert_close(out.view.download(stream.handle), dense(qkv))
