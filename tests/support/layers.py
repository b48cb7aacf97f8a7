"""Calls of the fused ops, as shapes alone."""

from kvplug.dtypes import FLOAT32, INT32, INT64
from kvplug.ops.checks import check_call
from kvplug.ops.fused import FUSED_OPS
from kvplug.ops.fused.attention_schedule import SPARE_ROWS, Work, schedule_attributes
from kvplug.ops.schema import TensorSpec


def layer_calls(tokens, batch, rows, dtype, cache, group=4):
    """Return (op, call) for each layer and each of its schedules."""
    calls = []

    def add(name, specs, attributes):
        calls.append((FUSED_OPS[name], check_call(FUSED_OPS[name], specs, attributes)))

    def schedule(work, *more, **sizes):
        attributes = schedule_attributes(work, dtype, cache, **sizes)
        add("AttentionSchedule", [*step, *more], attributes)
        return TensorSpec(INT32, (tokens + SPARE_ROWS, attributes["schedule_width"]))

    def activations(*shape):
        return TensorSpec(dtype, (tokens, *shape))

    slots, lengths, bounds, table, tree = (
        TensorSpec(INT32, shape) for shape in ((tokens,), (batch,), (batch + 1,), (batch, 300), (tokens, 2))
    )
    step = [slots, TensorSpec(INT64, (rows,)), lengths, bounds]

    caches = [TensorSpec(cache, (1000, 16, 2, size)) for size in (128, 64)]
    factors = [TensorSpec(FLOAT32, shape) for shape in ((tokens, 96), (tokens, 96), (128,), (128,))]
    shared = schedule(Work.KEY_VALUE, num_heads=2 * group, kv_heads=2, key_size=128, value_size=64, window=77)
    inputs = [activations(2 * group, 128), activations(2, 128), activations(500), *caches, *factors]
    attributes = {"rotary_size": 96, "interleaved": 1, "q_epsilon": 0.5, "k_epsilon": 0.25, "window": 77}
    add("AttentionLayer", [*inputs, *step, table, shared], attributes | {"v_strides": [500, 72, 1], "v_offset": 24})

    reader = [inputs[0], *caches, *factors[:3], *step[1:], table, shared]
    add("SharedCacheLayer", reader, {name: value for name, value in attributes.items() if name != "k_epsilon"})

    absorbed = {"num_heads": group, "kv_heads": 1, "key_size": 576, "value_size": 512}
    inputs = [activations(group, 576), TensorSpec(cache, (1000, 16, 1, 576)), activations(1, 576), *step, table]
    attributes = {"latent_size": 512, "scale": 0.1}
    add("LatentLayer", [*inputs, schedule(Work.LATENT, **absorbed), tree], attributes)

    own = {"num_heads": group, "kv_heads": group, "key_size": 128, "value_size": 96}
    inputs.append(schedule(Work.PREFIX, lengths, **absorbed))
    inputs.append(schedule(Work.OWN_TOKENS, lengths, rotary_size=64, rotary_pitch=576, **own))
    add("HybridLatentLayer", [*inputs, lengths, *(activations(group, size) for size in (192, 128, 96))], attributes)
    return calls
