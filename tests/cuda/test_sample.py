"""The sampling kernel, against the host's sampler in float64."""

from fractions import Fraction

import numpy as np
import pytest

import emulator
from kvplug.backends.device_sampler import DeviceSampler, pack_settings
from kvplug.cuda import driver
from kvplug.cuda.compiler import compile_kernel
from kvplug.cuda.device import ARCHITECTURES, Device
from kvplug.cuda.graphs import Graph
from kvplug.cuda.memory import empty, uploaded
from kvplug.cuda.plans import sample
from kvplug.model.sampling import RowSettings, Sample
from support.sampling import exponentials, kept_weights, philox, reference_sample

INF, MAX = np.inf, np.finfo(np.float32).max
FILTERS = [(0, 1.0), (40, 1.0), (0, 0.9), (50, 0.7)]


def sampled(logits, rows):
    samples = empty((len(rows),), sample.SAMPLE)
    views = uploaded(np.float32(logits)), uploaded(pack_settings(rows, len(rows))), samples
    DeviceSampler(*views, driver.current_device()).enqueue(0)
    return [Sample(*fields) for fields in samples.download().tolist()]


def draws(logits, count, **settings):
    rows = [RowSettings(key=0x9E3779B97F4A7C15, position=position, **settings) for position in range(count)]
    return [result.token for result in sampled(np.tile(logits, (count, 1)), rows)]


def normal_logits(size, seed=0, dtype=np.float32):
    return np.float32((3 * np.random.default_rng(seed).normal(size=size)).astype(dtype))


def rigged(logits, row):
    """Reorder the logits so that the race is won by the least likely token that is kept, or by any that is not.

    The tokens that should be dropped get the luckiest random numbers, likeliest first. Then comes the last token to
    keep, and the others get the unluckiest. So the winner shows exactly where the cut is.
    Return the logits, the row at a position where that works, and the last logit to keep.
    """
    ranked = np.sort(logits)[::-1]
    kept = np.count_nonzero(kept_weights(ranked, row))
    by_luck = np.concatenate([ranked[[kept, kept - 1]], ranked[kept + 1 :], ranked[: kept - 1][::-1]])
    reordered = np.empty_like(logits)
    for position in range(20):
        row = row._replace(position=position)
        reordered[np.argsort(exponentials(row, len(logits)))] = by_luck
        winners = [reference_sample(reordered, given).token for given in (row._replace(top_k=0, top_p=1.0), row)]
        if np.array_equal(reordered[winners], by_luck[:2]):
            return reordered, row, ranked[kept - 1]
    raise AssertionError("the random numbers of no position are uneven enough")


def test_the_references_generator_gives_the_known_answers_of_random123():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert philox(counter, key) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize("size", [1, 2, 3, 33, 259, 1025, 4099])
def test_each_row_gets_the_references_token_under_its_own_settings(cuda, size):
    rows = [RowSettings(), RowSettings(vocab_size=size // 2 + 1)]
    rows += [
        RowSettings(temperature, top_k, top_p, key=2**64 - 1 - top_k, position=2**31 - top_k - 1)
        for temperature in (0.3, 1.0, 5.0)
        for top_k, top_p in [*FILTERS, (1, 1.0), (2, 0.5), (size - 1, 0.99), (size, 1.0), (0, 0.05)]
    ]
    logits = normal_logits((len(rows), size), seed=size)
    assert sampled(logits, rows) == [reference_sample(*pair) for pair in zip(logits, rows, strict=True)]


@pytest.mark.parametrize(
    "size, dtype",
    [(1001, "float32"), (50_257, "float16"), (151_937, "float32"), (262_143, "float16"), (262_144, "float32")],
)
def test_the_last_token_kept_and_the_first_dropped_are_the_hosts(cuda, size, dtype):
    rows = [RowSettings(1.5, top_k, top_p, key=top_k) for top_k, top_p in [*FILTERS[1:], (1000, 0.99)]]
    logits, rows, last_kept = zip(*(rigged(normal_logits(size, 1, dtype), row) for row in rows), strict=True)
    assert [own[result.token] for own, result in zip(logits, sampled(logits, rows), strict=True)] == list(last_kept)


@pytest.mark.parametrize(
    "logits, settings, tokens",
    [
        ([1, 1, 1, 0], {"top_k": 2}, {0, 1, 2}),
        ([0.0, -0.0, -1], {"top_k": 1}, {0, 1}),
        ([0.5, 0, 0, 0, -1], {"top_p": 0.4}, {0, 1, 2, 3}),
        ([1, 1, 0], {"top_p": 0.0}, {0, 1}),
        # Of the ties only one counts towards the total, of which the first token then has more than top_p.
        ([1, 0, 0, 0], {"top_k": 2, "top_p": 0.7}, {0}),
        ([1, 0, 0, 0], {"top_k": 2, "top_p": 0.75}, {0, 1, 2, 3}),
        ([-INF, 0, -INF, 0, -INF], {}, {1, 3}),
        ([-INF, 0, -INF, 0, -INF], {"top_k": 4, "top_p": 0.999}, {1, 3}),
        ([-INF, -MAX, MAX], {"temperature": 1e308}, {1, 2}),
        ([-MAX, MAX, 0], {}, {1}),
        ([2, 1.999999, 2], {"temperature": 1e-320}, {0, 2}),
        ([-3, -2, -1], {"temperature": Fraction(9), "top_k": 10**30, "top_p": Fraction(1, 2)}, {1, 2}),
        ([0, 0, 9], {"vocab_size": 2, "top_k": 3}, {0, 1}),
    ],
    ids=str,
)
def test_ties_and_extremes_keep_the_hosts_tokens(cuda, logits, settings, tokens):
    settings = {"temperature": 1.0} | settings
    row = RowSettings(**settings)
    row = row._replace(temperature=float(row.temperature), top_p=float(row.top_p))
    assert set(np.flatnonzero(kept_weights(np.float32(logits[: row.vocab_size]), row))) == tokens
    assert set(draws(logits, 40, **settings)) == tokens


@pytest.mark.parametrize("top_k, top_p, kept, limit", [(0, 1.0, 20, 43.82), (12, 0.8, 9, 26.12), (2, 1.0, 2, 10.83)])
def test_tokens_have_the_hosts_distribution(cuda, top_k, top_p, kept, limit):
    """Pearson's test. The limits are the 99.9th percentiles for `kept - 1` degrees of freedom."""
    logits, count, row = normal_logits(20) / 3, 3000, RowSettings(1.5, top_k, top_p)
    if kept == 2:
        logits[0] = 2.5  # only a few uneven tokens tell exponential noise from uniform
    weights = kept_weights(logits, row)
    assert np.count_nonzero(weights) == kept
    found = np.bincount(draws(logits, count, temperature=1.5, top_k=top_k, top_p=top_p), minlength=20)
    expected = count * weights[weights > 0] / weights.sum()
    assert not found[weights == 0].any()
    assert np.sum((found[weights > 0] - expected) ** 2 / expected) < limit


@pytest.mark.parametrize("row", [RowSettings(), RowSettings(1.0, 2, 0.5), RowSettings(top_two=True)], ids=str)
def test_a_row_that_is_not_finite_reports_it_and_leaves_the_others_alone(cuda, row):
    logits = [[1, -np.nan, INF], [0, INF, 1], [-INF] * 3, [0, 90, -INF]]
    results = sampled(logits, [row] * 4)
    assert [str(result.max_logit) for result in results] == ["nan", "inf", "-inf", "90.0"]
    assert [result.token for result in results] == [1, 1, 0, 1]


def test_the_two_likeliest_tokens_come_with_their_probabilities(cuda):
    logits = normal_logits((3, 2051))
    logits[1, [7, 900, 2050]] = 20
    rows = [RowSettings(top_two=True), RowSettings(top_two=True), RowSettings(top_two=True, vocab_size=100)]
    for result, *given in zip(sampled(logits, rows), logits, rows, strict=True):
        assert result == pytest.approx(reference_sample(*given), rel=1e-6)


def test_a_graph_reads_new_settings_and_skips_rows_that_have_none(cuda):
    logits = normal_logits((3, 700))
    settings, samples = uploaded(pack_settings([], 3)), uploaded(np.zeros(3, sample.SAMPLE))
    graph = Graph(DeviceSampler(uploaded(logits), settings, samples, cuda.ordinal).enqueue)
    for top_k, top_p in FILTERS:
        row = RowSettings(2.0, top_k, top_p, position=top_k)
        settings.upload(pack_settings([RowSettings(needs_logits=True), row], 3))
        graph.launch(0)
        assert samples.download().tolist() == [(0,) * 5, reference_sample(logits[1], row), (0,) * 5]


def test_the_order_of_warps_changes_nothing(emulated):
    rows = [RowSettings(1.0, top_k, top_p) for top_k, top_p in FILTERS] + [RowSettings(top_two=True)]
    logits = normal_logits((len(rows), 2049))
    with driver.on_device(emulated.ordinal):
        expected = sampled(logits, rows)
        for seed in range(2):
            with emulator.block_order(seed), emulator.profile() as launches:
                assert sampled(logits, rows) == expected
            assert [launch.kernel for launch in launches] == ["sample"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernel_does_not_spill(architecture):
    log = compile_kernel(sample.kernel(Device(architecture))).log
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    assert "warning" not in log
