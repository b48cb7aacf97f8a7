"""A prompt's latent attention: MLAPrefill, and the joined keys that its peers need."""

from functools import cached_property

import numpy as np
from onnx import helper

from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN
from kvplug_bench.cpu.onnx_layers import layers_run
from kvplug_bench.cpu.step_data import Dense, exact_normal, repeated, shuffled_blocks
from kvplug_bench.cpu.workload import BLOCK_SIZE, CACHE_TYPES, LatentWorkload
from kvplug_bench.timing import Contestant


class Prompt:
    def __init__(self, work: LatentWorkload) -> None:
        self.work = work
        shapes = [
            *((work.heads, size) for size in (work.key_size, work.nope_size, work.value_size)),
            (1, work.row_size),
        ]
        self.q, self.k_nope, self.v, self.rows = (
            exact_normal(seed, (work.context, *shape)).astype(CACHE_TYPES[work.cache])
            for seed, shape in enumerate(shapes)
        )

    def kvplug_ops(self, threads: int) -> Contestant:
        """ReshapeAndCache, then MLAPrefill, over shuffled blocks."""
        table, slots = shuffled_blocks(self.work.context)
        inputs = {"q": self.q, "k_nope": self.k_nope, "v": self.v, "rows": self.rows, "slots": slots.ravel()}
        inputs |= {"table": table, "bounds": np.array([0, self.work.context], np.int32)}
        attended = ["q", "k_nope", "v", "cache.out", "table", "bounds", "bounds"]
        nodes = [
            helper.make_node("ReshapeAndCache", ["rows", "cache", "slots"], ["cache.out"], domain=DOMAIN, has_value=0),
            helper.make_node("MLAPrefill", attended, ["output"], domain=DOMAIN),
        ]
        cache = aligned_zeros((1, table.size, BLOCK_SIZE, *self.rows.shape[1:]), self.rows.dtype)
        output = aligned_zeros((1, *self.v.shape), self.v.dtype)
        return Contestant(layers_run(nodes, inputs, {"cache": cache}, {"output": output}, threads), lambda: output)

    @cached_property
    def dense(self) -> Dense:
        """The peers are not charged for joining the keys."""
        keys = np.concatenate([self.k_nope, self.rows[..., self.work.latent_size :].repeat(self.work.heads, 1)], axis=2)
        return Dense(self.q[None].astype(np.float32), *(repeated(rows.swapaxes(0, 1), 1, 1) for rows in (keys, self.v)))
