"""The launches of CausalConv1d and GatedLinearAttention, from plugins/cuda/recurrent."""

from ctypes import Structure, c_float, c_int32
from dataclasses import replace

from kvplug.cuda.device import Device
from kvplug.cuda.plan import Kernel, Launch, Plan, Pointer, ceil_div, round_up
from kvplug.cuda.plans.attributes import check_count
from kvplug.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32
from kvplug.ops.schema import INT32_MAX, Call

THREADS = 128
WARPS = THREADS // 32
MAX_GRID_Y = 65535
INDICES = ("initial_state_slots", "state_slot_mapping", "cu_seqlens_q")

MAX_HISTORY = 128  # a convolution's window is in registers
MIN_RUN = 16  # of tokens, for one block of a convolution

CHUNK = 16
MAX_SHORT = 8  # a sequence with more tokens is taken in chunks
MAX_CHUNKED_KEY_SIZE = 256
INPUT_TERMS = {BFLOAT16: 1, FLOAT16: 2, FLOAT32: 3}


class StateStep(Structure):
    _fields_ = [(name, c_int32) for name in ("tokens", "batch", "num_slots")]


class ConvConstants(Structure):
    _fields_ = [("step", StateStep), *((name, c_int32) for name in ("channels", "splits", "silu"))]


class LinearConstants(Structure):
    _fields_ = [
        ("step", StateStep),
        *((name, c_int32) for name in ("key_heads", "value_heads", "value_size", "max_short", "l2_norm")),
        ("scale", c_float),
    ]


def plan_conv(call: Call, device: Device) -> Plan:
    sizes = call.known_sizes
    step = _step(call)
    check_count("history", sizes["history"], MAX_HISTORY)
    vector_size = 4 if sizes["channels"] % 4 == 0 and sizes["history"] <= 16 else 1
    check_count("channels", sizes["channels"], MAX_GRID_Y * THREADS * vector_size)
    if not step.tokens:
        return Plan()

    kernel = Kernel.of(
        "recurrent/causal_conv.cu",
        device.architecture,
        activation=call.inputs["input"].dtype,
        taps=sizes["kernel_size"],
        dilation=call.attributes["dilation"],
        vector_size=vector_size,
    )
    groups = ceil_div(sizes["channels"], THREADS * vector_size)
    # Any one sequence may have all the tokens that the others leave. Their spare blocks only cost time, hence the cap.
    longest = step.tokens - step.batch + 1
    max_splits = 128 * device.multiprocessors // (groups * (step.batch + 1))
    splits = max(min(ceil_div(longest, MIN_RUN), max_splits), 1)
    launch = Launch(
        kernel,
        grid=((step.batch + 1) * splits, groups),
        threads=THREADS,
        pointers=tuple(map(Pointer, ("input", "weight", "bias", "state_out", "output", *INDICES))),
        constants=bytes(ConvConstants(step, sizes["channels"], splits, call.attributes["silu"])),
    )
    return Plan((launch,), alignments=_alignments(call, vector_size > 1))


def plan_linear_attention(call: Call, device: Device) -> Plan:
    """Plan the token-by-token kernel, and unless the step has one token for each sequence, the chunked one too."""
    sizes = call.known_sizes
    step = _step(call)
    is_chunked = _can_chunk(call) and step.tokens > max(step.batch, MAX_SHORT)
    scale = call.attributes["scale"]
    constants = LinearConstants(
        step,
        *(sizes[name] for name in ("key_heads", "value_heads", "value_size")),
        max_short=MAX_SHORT if is_chunked else INT32_MAX,
        l2_norm=call.attributes["l2_norm"],
        scale=sizes["key_size"] ** -0.5 if scale is None else scale,
    )
    vector_size, row_lanes = _decode_lanes(call)
    decode = Launch(
        _decode_kernel(call, device),
        grid=(step.batch + 1, _column_groups(call, warp_columns=32 // row_lanes * vector_size)),
        threads=THREADS,
        pointers=tuple(map(Pointer, ("query", "key", "value", "log_decay", "beta", "state_out", "output", *INDICES))),
        constants=bytes(constants),
    )
    if not step.tokens:
        return Plan()
    launches = [decode]
    if is_chunked and step.batch:
        kernel, shared_bytes = _prefill_kernel(call, device)
        grid = (step.batch, _column_groups(call, warp_columns=16))
        launches.append(replace(decode, kernel=kernel, grid=grid, shared_bytes=shared_bytes))
    gates = {"log_decay", "beta"}
    alignments = _alignments(call, vector_size > 1 or _can_chunk(call))
    return Plan(tuple(launches), alignments={name: size for name, size in alignments.items() if name not in gates})


def linear_kernels_up_to(call: Call, device: Device) -> set[Kernel]:
    kernels = {_decode_kernel(call, device)}
    if _can_chunk(call) and call.known_sizes["tokens"] > MAX_SHORT:
        kernels.add(_prefill_kernel(call, device)[0])
    return kernels


def _step(call: Call) -> StateStep:
    sizes = call.known_sizes
    check_count("tokens", sizes["tokens"], 2**30)
    check_count("batch", sizes["batch"], 2**30)
    return StateStep(sizes["tokens"], sizes["batch"], sizes["num_slots"])


def _alignments(call: Call, takes_vectors: bool) -> dict[str, int]:
    read = [name for name, spec in call.inputs.items() if spec.dtype != INT32 and name != "state"]
    return dict.fromkeys((*read, "output", "state_out"), 16) if takes_vectors else {}


def _can_chunk(call: Call) -> bool:
    sizes = call.known_sizes
    return sizes["key_size"] <= MAX_CHUNKED_KEY_SIZE and sizes["key_size"] % 8 == 0 and sizes["value_size"] % 2 == 0


def _column_groups(call: Call, warp_columns: int) -> int:
    sizes = call.known_sizes
    groups = ceil_div(sizes["value_size"], WARPS * warp_columns)
    check_count("value_heads", sizes["value_heads"], MAX_GRID_Y // groups)
    return sizes["value_heads"] * groups


def _decode_lanes(call: Call) -> tuple[int, int]:
    """Return a lane's columns, and the lanes that share a column. A lane has at most 64 elements of the state."""
    sizes = call.known_sizes
    vector_size = 4 if sizes["value_size"] % 4 == 0 and sizes["key_size"] <= 512 else 1
    row_lanes = next((lanes for lanes in (4, 8, 16) if sizes["key_size"] <= 16 * lanes), 32)
    return vector_size, row_lanes


def _linear_kernel(name: str, call: Call, device: Device, **macros: int) -> Kernel:
    return Kernel.of(
        f"recurrent/{name}.cu",
        device.architecture,
        activation=call.inputs["query"].dtype,
        key_size=call.known_sizes["key_size"],
        delta_rule=int("beta" in call.inputs),
        **macros,
    )


def _decode_kernel(call: Call, device: Device) -> Kernel:
    vector_size, row_lanes = _decode_lanes(call)
    return _linear_kernel("linear_decode", call, device, vector_size=vector_size, row_lanes=row_lanes)


def _prefill_kernel(call: Call, device: Device) -> tuple[Kernel, int]:
    """Return the chunked kernel and its shared memory, which holds a `Chunk` of chunk.cuh for each warp if it can."""
    term_bytes = 2 * CHUNK * round_up(call.known_sizes["key_size"], 16)
    chunk_bytes = 2 * INPUT_TERMS[call.inputs["query"].dtype] * term_bytes + 4 * CHUNK * (2 * 24 + 6)
    chunks = min(WARPS, device.shared_bytes(1) // chunk_bytes)
    shared_bytes = chunks * chunk_bytes
    return _linear_kernel("linear_prefill", call, device, round_chunks=chunks, shared_bytes=shared_bytes), shared_bytes
