"""A prompt's latent attention: MLAPrefill, and torch SDPA on the joined keys."""

import numpy as np
import torch
from onnx import helper

from kvplug.dtypes import Array
from kvplug.memory import aligned_zeros
from kvplug.ops import DOMAIN
from kvplug_cli.bench.contestants import Run, heads_first, onnx_runs, shuffled_blocks
from kvplug_cli.bench.workload import BLOCK_SIZE, LatentWorkload


class Prompt:
    def __init__(self, work: LatentWorkload) -> None:
        rng = np.random.default_rng(0)
        self.work = work
        self.q, self.k_nope, self.v = (
            rng.standard_normal((work.context, work.heads, size), np.float32)
            for size in (work.key_size, work.nope_size, work.value_size)
        )
        self.rows = rng.standard_normal((work.context, 1, work.row_size), np.float32)

    def kvplug_ops(self, threads: int) -> list[Run]:
        """ReshapeAndCache, then MLAPrefill, over shuffled blocks."""
        table, slots = shuffled_blocks(self.work.context)
        inputs = {"q": self.q, "k_nope": self.k_nope, "v": self.v, "rows": self.rows, "slots": slots}
        inputs |= {"table": table[None], "bounds": np.array([0, self.work.context], np.int32)}
        attended = ["q", "k_nope", "v", "cache.out", "table", "bounds", "bounds"]
        nodes = [
            helper.make_node("ReshapeAndCache", ["rows", "cache", "slots"], ["cache.out"], domain=DOMAIN, has_value=0),
            helper.make_node("MLAPrefill", attended, ["output"], domain=DOMAIN),
        ]
        cache = aligned_zeros((len(table), BLOCK_SIZE, *self.rows.shape[1:]), self.rows.dtype)
        return onnx_runs(nodes, inputs, [{"cache": cache}], self.v.shape, threads)

    def torch_sdpa(self, threads: int) -> list[Run]:
        """It is not charged for joining the keys, nor for padding the values, which its flash kernel needs."""
        work = self.work
        torch.set_num_threads(threads)
        keys = np.concatenate([self.k_nope, self.rows[..., work.latent_size :].repeat(work.heads, 1)], axis=2)
        values = np.pad(self.v, [(0, 0), (0, 0), (0, work.key_size - work.value_size)])
        q, k, v = (torch.from_numpy(heads_first(rows)) for rows in (self.q, keys, values))

        def run() -> Array:
            output = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return output.numpy()[0, ..., : work.value_size].swapaxes(0, 1)

        return [run]
