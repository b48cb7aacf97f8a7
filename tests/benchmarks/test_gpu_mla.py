"""The MLA workloads of `kvplug bench --device cuda`."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kvplug import KvplugError
from kvplug_bench.gpu import suite
from kvplug_bench.gpu.grid import gpu_workloads
from kvplug_bench.gpu.mla_workload import MLADecodeWorkload, MLAPrefillWorkload
from kvplug_bench.gpu.workload import GpuWorkload
from kvplug_bench.peers import gpu

DECODE, PREFILL = MLADecodeWorkload(16, 1, 576, 40, 1, batch=2), MLAPrefillWorkload(2, 2, 192, 40, 40, batch=2)


def test_the_default_workloads_cover_both_ops():
    titles = {work.title for work in gpu_workloads(context=4096, prefill=2048)}
    assert {"MLA decode 128/1/576, 64 x 4096", "MLA prefill 16/16/192, 1 x 8192"} < titles


@pytest.mark.parametrize(
    "work, moved, flops",
    [
        (DECODE, 2 * 2 * (40 * 576 + 16 * (576 + 512)), 2 * 2 * 16 * 40 * (576 + 512)),
        (PREFILL, 2 * 2 * 40 * (64 + 2 * (256 + 320)), 2 * 2 * 2 * 820 * 320),
    ],
    ids=["decode", "prefill"],
)
def test_a_benchmark_checks_its_output_and_counts_its_work(cuda, monkeypatch, work, moved, flops):
    monkeypatch.setattr(suite, "MAX_COPIES", 2)
    result = suite.benchmarks([GpuWorkload(8, 2, 64, 16, 1), work], 1)[work.title]()
    microseconds = result["microseconds"]["kvplug"]
    assert result["gigabytes_per_second"] == pytest.approx(moved / microseconds / 1e3)
    assert result["teraflops"] == pytest.approx(flops / microseconds / 1e6)


def assert_attends(work, run):
    output = run(1).numpy().reshape(work.output_shape)
    work.check(output)
    with pytest.raises(KvplugError, match="differs"):
        work.check(output[..., ::-1])


def test_sdpa_is_given_the_same_steps():
    assert_attends(PREFILL, gpu.torch_sdpa(PREFILL, 2, "cpu", "FLASH_ATTENTION"))
    assert_attends(DECODE, gpu.torch_sdpa_over_latents(DECODE, 2, "cpu", "MATH"))


def attend(query, keys, values, **options):
    heads_first = (rows.transpose(0, 1).float() for rows in (query, keys, values))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options).transpose(0, 1)


class Latent:
    """What FlashInfer documents of its wrapper for MLA."""

    def __init__(self, workspace):
        pass

    def plan(self, bounds, pages, indices, lengths, heads, latent, rotary, page_size, causal, scale, q_type, kv_type):
        self.tables, self.lengths, self.scale = indices.split(pages.diff().tolist()), lengths, scale
        self.shapes = [(heads, latent), (heads, rotary), (page_size, latent), (page_size, rotary)]

    def run(self, *parts):
        assert [part.shape[1:] for part in parts] == self.shapes
        query, cache = torch.cat(parts[:2], -1), torch.cat(parts[2:], -1)
        keys = [
            cache[table].flatten(0, 1)[:length, None] for table, length in zip(self.tables, self.lengths, strict=True)
        ]
        return torch.cat([attend(q[None], k, k[..., :512], scale=self.scale) for q, k in zip(query, keys, strict=True)])


class Ragged:
    def __init__(self, workspace, kv_layout):
        pass

    def plan(self, bounds, key_bounds, heads, kv_heads, head_dim_qk, head_dim_vo, causal, q_data_type):
        self.counts, self.causal = bounds.diff().tolist(), causal

    def run(self, *tensors):
        sequences = zip(*(tensor.split(self.counts) for tensor in tensors), strict=True)
        return torch.cat([attend(*sequence, is_causal=self.causal) for sequence in sequences])


def test_flashinfer_is_given_the_same_steps(monkeypatch):
    mla = SimpleNamespace(BatchMLAPagedAttentionWrapper=Latent)
    monkeypatch.setitem(
        sys.modules, "flashinfer", SimpleNamespace(mla=mla, BatchPrefillWithRaggedKVCacheWrapper=Ragged)
    )
    monkeypatch.setattr(gpu, "FLASHINFER_WORKSPACE_BYTES", 16)
    assert_attends(DECODE, gpu.flashinfer_mla(DECODE, 2, "cpu"))
    assert_attends(PREFILL, gpu.flashinfer_ragged(PREFILL, 2, "cpu"))
