"""The recurrent ops beside ONNX Runtime's own, in float32 at the sizes of Qwen3.5-0.8B. Both update states in place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from onnx import helper

from kvplug.dtypes import FLOAT32, Array
from kvplug.errors import KvplugError
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN
from kvplug.ort.session import translate_errors
from kvplug.testing.recurrent_cases import CONV, LINEAR, conv_inputs, linear_inputs
from kvplug_bench.clocks import host_clock
from kvplug_bench.cpu.onnx_layers import onnx_layers
from kvplug_bench.harness import OURS, Implementation, Result, measure
from kvplug_bench.machine import rotated_bytes
from kvplug_bench.peers.recurrent import OUTPUTS, contrib_call, swapped

PEER = "ONNX Runtime"
HEADS = 16
HEAD_SIZE = 128
CHANNELS = 3 * HEADS * HEAD_SIZE
KERNEL_SIZE = 4
MAX_LAYERS = 128
TOLERANCE = 1e-4  # between the two outputs, as a share of the largest value


@dataclass(frozen=True)
class RecurrentWorkload:
    """`tokens` new tokens in each of `batch` sequences."""

    op: str
    tokens: int
    batch: int

    @property
    def title(self) -> str:
        return f"{self.op} " + (f"decode, batch {self.batch}" if self.tokens == 1 else f"prefill, {self.tokens} tokens")


def recurrent_workloads(batches: Sequence[int], prefills: Sequence[int]) -> Iterator[RecurrentWorkload]:
    steps = [*((1, batch) for batch in batches), *((tokens, 1) for tokens in prefills)]
    for op, step in product((LINEAR, CONV), steps):
        yield RecurrentWorkload(op, *step)


def time_recurrent(work: RecurrentWorkload, threads: int, rounds: int) -> Result:
    inputs, attributes = _call(work)
    state = inputs.pop("state")
    # In a model, a step finds the states in memory and not in the CPU's caches.
    layers = min(-(-rotated_bytes() // state.nbytes), MAX_LAYERS) if work.tokens == 1 else 1
    output_like = "input" if work.op == CONV else "value"

    names = list(inputs)
    names.insert(names.index("initial_state_slots"), "state")
    node = helper.make_node(work.op, names, OUTPUTS, domain=DOMAIN, **attributes)
    runs = {OURS: onnx_layers([node], inputs, _copies(state, layers), threads, output_like)}
    runs[OURS].run()
    left_out = {}
    try:
        with translate_errors("it has no such op here"):
            peer = contrib_call(work.op, inputs, attributes)
            runs[PEER] = onnx_layers([peer.node], peer.inputs, _copies(swapped(state), layers), threads, output_like)
    except KvplugError as error:
        left_out[PEER] = str(error)
    else:
        runs[PEER].run()
        _check_agreement(work, runs[OURS], runs[PEER])

    timings = measure(runs, rounds, host_clock, alternate=True)
    return {
        "title": f"{work.title}, {threads} thread{'s' if threads > 1 else ''}",
        "milliseconds": timings.medians(1e3),
        "tokens_per_second": work.tokens * work.batch / timings.median(OURS),
        "left_out": left_out,
        **timings.against_fastest(runs.keys() - {OURS}),
    }


def _call(work: RecurrentWorkload) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the inputs and attributes of a step in which sequence `b` reads and writes slot `b`."""
    counts = [work.tokens] * work.batch
    if work.op == CONV:
        inputs = conv_inputs(channels=CHANNELS, taps=KERNEL_SIZE, bias=False, dtype=FLOAT32, counts=counts)
    else:
        inputs = linear_inputs(heads=(HEADS, HEADS), sizes=(HEAD_SIZE, HEAD_SIZE), dtype=FLOAT32, counts=counts)
    inputs["state"] = inputs["state"][inputs["initial_state_slots"]]
    inputs["initial_state_slots"][:] = np.arange(work.batch)
    inputs["state_slot_mapping"][work.tokens - 1 :: work.tokens] = np.arange(work.batch)
    attributes = {"silu": 1} if work.op == CONV else {"l2_norm": 1}
    return {name: _aligned(array, array.shape) for name, array in inputs.items()}, attributes


def _aligned(array: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast an array into memory that is aligned as ONNX Runtime's own tensors are."""
    copy = aligned_zeros(shape, array.dtype)
    copy[...] = array
    return copy


def _copies(state: Array, layers: int) -> dict[str, Array]:
    return {"state": _aligned(state, (layers, *state.shape))}


def _check_agreement(work: RecurrentWorkload, ours: Implementation, peer: Implementation) -> None:
    expected = peer.output()
    difference = np.abs(ours.output() - expected).max()
    if not difference <= TOLERANCE * np.abs(expected).max():
        raise KvplugError(f"In {work.title}, kvplug's output differs from {PEER}'s by {difference:.2g}.")
