"""The targets' rules, on made-up rows."""

import pytest

from kvplug_bench.cpu import verdicts as v
from support.races import LAST_LEVEL_CACHE, SMALL, made_up


def judged(target, *races):
    return [verdict for verdict in v.judge(races, LAST_LEVEL_CACHE) if verdict.target == target]


@pytest.mark.parametrize(
    "target, row, found, needed, met",
    [
        (v.NEVER_SLOWER, {"speedup": 1.01, "context": SMALL, "cache": "int8"}, 1.01, 1, True),
        (v.NEVER_SLOWER, {"speedup": 0.99, "memory": 0.95}, 0.99, 1, False),  # no share of a limit excuses it
        (v.TWICE, {"speedup": 1.9, "memory": 0.5}, 1.9, 2, False),
        (v.TWICE, {"speedup": 1.5, "memory": 0.75}, 1.5, 1.6, False),
        (v.TWICE, {"speedup": 1.8, "memory": 0.9}, 1.8, 1.6, True),
        (v.AT_THE_LIMIT, {"memory": 0.79, "fma": 0.75}, 0.79, 0.8, False),
        (v.AT_THE_LIMIT, {"memory": 0.3, "fma": 0.81}, 0.81, 0.8, True),
        (v.SIXTEEN_BITS, {"cache": "float16", "baseline": 1.4, "memory": 0.6}, 1.4, 1.5, False),
        (v.SIXTEEN_BITS, {"cache": "bfloat16", "baseline": 1.2, "fma": 0.84}, 1.2, 1.0, True),
        (v.PREFILL_LEAD, {"kind": "prefill", "speedup": 1.1, "fma": 0.5}, 1.1, 1.2, False),
        (v.PREFILL_LEAD, {"kind": "prefill", "speedup": 1.1, "fma": 0.77}, 1.1, 1.0, True),
        (v.PREFILL_LEAD, {"kind": "prefill", "cache": "bfloat16", "speedup": 1.1, "fma": 1.1}, 1.1, 1.2, False),
        (v.PREFILL_PEAK, {"kind": "prefill", "speedup": 3, "fma": 0.69}, 0.69, 0.7, False),
        (v.DRAFTS, {"kind": "drafts", "baseline": 1 / 1.1, "fma": 0.3}, 1.1, 1.2, True),
        (v.DRAFTS, {"kind": "drafts", "baseline": 1 / 1.3, "fma": 0.3}, 1.3, 1.2, False),
        (v.DRAFTS, {"kind": "drafts", "baseline": 0.25, "fma": 0.8}, 1.25, 1 / 0.7, True),
        (v.DRAFTS, {"kind": "drafts", "baseline": 0.25, "fma": 0.5}, 2, 1 / 0.7, False),
        (v.WRITE, {"kind": "write", "speedup": 0.69, "fma": 0}, 0.69, 0.7, False),
    ],
)
def test_a_rule(target, row, found, needed, met):
    (verdict,) = judged(target, made_up(**row))
    assert (verdict.found, verdict.needed, verdict.met) == (pytest.approx(found), pytest.approx(needed), met)


def test_the_mean_is_geometric_and_of_float32_alone():
    (verdict,) = judged(v.TWICE, made_up(speedup=1), made_up(speedup=3.61), made_up(cache="float16", speedup=50))
    assert (verdict.found, verdict.met) == (pytest.approx(1.9), False)


def test_a_cache_is_large_if_it_exceeds_the_cpus_in_its_own_type():
    rows = [made_up(context=4096), made_up(context=4097), made_up(context=8192, cache="float16", baseline=1)]
    assert [verdict.row for verdict in v.judge(rows, LAST_LEVEL_CACHE)] == [rows[1].title]


def test_8_bits_must_beat_the_faster_16_bit_type_of_the_same_step():
    wide = [made_up(cache="float16", baseline=1.6), made_up(cache="bfloat16", baseline=2)]
    others = [made_up(cache="float16", baseline=9, **other) for other in ({"threads": 2}, {"batch": 16})]
    narrow = [made_up(cache="int8", baseline=2.2), made_up(cache="fp8", baseline=1.8)]
    verdicts = judged(v.EIGHT_BITS, *wide, *others, *narrow)
    assert [(round(verdict.found, 2), verdict.met) for verdict in verdicts] == [(1.1, True), (0.9, False)]


def test_the_summary_names_the_worst_row():
    rows = [made_up("drafts", baseline=1 / cost, threads=threads) for threads, cost in enumerate((1.0, 1.5, 1.3), 1)]
    worst = "1.50x against 1.20x: drafts 32/8/128, 1 x 32768, float32, 2 threads"
    assert v.summary(v.judge(rows, LAST_LEVEL_CACHE)) == [[v.DRAFTS, "missed", "1 of 3", worst]]


@pytest.mark.parametrize(
    "target, found, needed, figures",
    [
        (v.TWICE, 1.638, 1.642, "1.638x against 1.642x"),
        (v.TWICE, 1.642, 1.638, "1.64x against 1.64x"),
        (v.PREFILL_PEAK, 0.698, 0.7, "69.8% against 70.0%"),
    ],
)
def test_a_narrow_miss_does_not_read_as_a_tie(target, found, needed, figures):
    assert v.Verdict(target, "a row", found, needed).figures == figures
