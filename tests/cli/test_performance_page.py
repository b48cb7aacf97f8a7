"""tools/performance.py, on made-up results."""

import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

import performance
from kvplug_bench.cpu.workload import CpuWorkload, LatentWorkload
from support.figures import publish
from support.races import LAST_LEVEL_CACHE, SMALL, made_up

REGION = re.compile(r"<!-- ([\w-]+) -->\n(.*?)<!-- /\1 -->", re.DOTALL)
ROWS = {
    "decode": [
        *(made_up(speedup=speedup, memory=0.9, threads=threads) for threads, speedup in ((1, 4), (2, 0.5))),
        *(made_up(speedup=1, context=SMALL, threads=threads) for threads in (1, 2)),
        *(made_up(cache="fp8", baseline=3, threads=threads) for threads in (1, 2)),
    ],
    "drafts": [made_up("drafts", baseline=0.25, fma=0.5)],
    "prefill": [made_up("prefill", context=2048, speedup=1.5, fma=0.75)],
    "write": [made_up("write", context=2048, speedup=0.6, fma=0)],
    "mla": [made_up("prefill", speedup=1.1, fma=0.6, work=LatentWorkload(2048, 2048))],
    "pool": [],
    "batches": [made_up(speedup=2, batch=batch) for batch in (1, 2)],
}
SETTING = {"cpu": "Abacus", "kernels": "portable", "last_level_cache_bytes": LAST_LEVEL_CACHE, "narrowing": []}
SETTING |= {"onnxruntime": "1", "torch": "2", "transformers": None, "llama.cpp": None, "mla_races": []}
SETTING |= {"too_large": [asdict(CpuWorkload(32, 32, 128, 32768, 1, 16))], "pooled": "a step"}
SETTING |= {"pools": [{"pool_megabytes": 1100, "milliseconds": 1.5, "extra_megabytes": None}]}
MODEL_ROW = {"name": "Decode", "unit": "tokens/s", "ours": 55, "peer": 50, "peer_name": "another", "note": ""}
MODEL_ROW |= {"ratio": 1.1, "spread": [1, 1.3], "target": 1.2, "agreement": 1}
MODEL = {"dtype": "float32", "cpu": "Abacus", "threads": 2, "versions": {}, "rows": [MODEL_ROW]}


@pytest.fixture
def page(tmp_path):
    """The real page's prose, with empty regions."""
    text = (performance.ROOT / "docs/performance.md").read_text(encoding="utf-8")
    (path := tmp_path / "performance.md").write_text(REGION.sub(r"<!-- \1 -->\n<!-- /\1 -->", text), encoding="utf-8")
    return path


def render(page, results, *arguments):
    for part, result in results.items():
        page.with_name(f"{part}.json").write_text(json.dumps(result))
    performance.main(["--page", str(page), "--results", str(page.parent), *(arguments or ["--render"])])
    return dict(REGION.findall(page.read_text(encoding="utf-8")))


def test_results_fill_their_regions_and_leave_the_prose(page):
    before = page.read_text(encoding="utf-8")
    results = {part: SETTING | {"races": [*map(asdict, races)]} for part, races in ROWS.items()}
    regions = render(page, results | {"model": MODEL})
    assert REGION.sub("", page.read_text(encoding="utf-8")) == REGION.sub("", before)
    assert all(name.startswith(("gpu-", "accuracy")) for name, text in regions.items() if not text)
    for name, expected in {
        "machine": "for lack of memory: 32/32/128 at 16 x 32,768.",
        "targets": "| **missed** | 3 of 4 | 0.50x against 1.00x: decode 32/8/128, 1 x 32768, float32, 2 threads |",
        "decode": "| float32, 1 thread | 2.00x (1.00x-4.00x) |  | 90% (90%-90%) |",
        "decode-rows": "| 4.00x (3.60-4.40) SDPA | 90% memory | 2.00 | **0.50x** (0.45-0.55) SDPA | 90% memory |",
        "prefill": "| MLA, 2,048, float32 | 2.00 | **1.10x** (0.99-1.21) SDPA | **60%** FMA |",
        "drafts": "| **2.00x** (4.0) |",
        "write": "| 2,048 tokens of 8/128, 1 thread | **60%** |",
        "model": "| Decode | 55.0 tokens/s | 50.0, another | **1.10x** (1.00-1.30) | 1.2x | 100% |",
        "model-targets": "0 of its 1 targets. **Missed:** Decode (1.10x against 1.2x).",
    }.items():
        assert expected in regions[name]
    plots = {page.parent / link for link in re.findall(r"\((plots/.*?)\)", before)}
    assert plots == set(page.parent.glob("plots/*"))
    assert all(ElementTree.parse(plot).getroot().tag.endswith("svg") for plot in plots)


def test_a_tests_figures_reach_the_page_and_partial_results_of_the_ops_do_not(page, monkeypatch, capsys):
    publish("accuracy", "tiny", {"Worst step": "1e-4"})
    printed = f"..{capsys.readouterr().out}.\n3 passed"
    monkeypatch.setattr(performance, "output_of", lambda *_, **__: printed)
    regions = render(page, {"decode": SETTING | {"races": []}}, "--part", "accuracy")
    assert {name: text.splitlines()[-2] for name, text in regions.items() if text} == {"accuracy": "| tiny | 1e-4 |"}


def test_a_failed_test_is_named_and_its_figure_still_reaches_the_page(page, monkeypatch):
    test = page.with_name("test_miss.py")
    test.write_text("""def test_miss():
    print('figures: {"region": "gpu-balance", "row": "tiny", "cells": {"Busy": "7%"}}')
    assert False""")
    monkeypatch.setitem(performance.TESTS, "gpu", [test])
    with pytest.raises(SystemExit, match=r"FAILED .*test_miss"):
        render(page, {}, "--part", "gpu")
    assert "| tiny | 7% |" in page.read_text(encoding="utf-8")


def test_a_missing_region_changes_nothing(page):
    before = page.read_bytes()
    with pytest.raises(SystemExit, match="no region from <!-- elsewhere -->"):
        render(page, {"model": MODEL, "gpu": {"figures": [{"region": "elsewhere", "row": "", "cells": {}}]}})
    assert page.read_bytes() == before


def test_a_part_that_fails_keeps_its_last_results(page):
    with pytest.raises(SystemExit, match="--cache is 'int4'"):
        render(page, {"write": "earlier"}, "--part", "write", "--", "--cache=int4")
    assert json.loads(page.with_name("write.json").read_text()) == "earlier"
