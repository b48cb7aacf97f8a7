"""The schedule kernel: its items are sound for any lengths, and in a simulation they keep an H100 busy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import emulator
from kvplug.cuda import driver
from kvplug.cuda.plans.schedule import ScheduleConstants
from kvplug.dtypes import FLOAT16
from kvplug.testing.inputs import attention_inputs
from kvplug.testing.judge import check
from support.figures import publish
from support.simulation import H100, Shape, plan_of, scheduled, simulate

# Each with the least size of step, as the microseconds that it would ideally take, for which the promise is made.
SHAPES = {
    **dict.fromkeys([Shape(8, 1, 128), Shape(16, 2, 128), Shape(9, 3, 64), Shape(28, 4, 128), Shape(32, 8, 128)], 25),
    **dict.fromkeys([Shape(16, 1, 576), Shape(128, 1, 576), Shape(16, 1, 576, 4), Shape(32, 8, 128, 4)], 25),
    **dict.fromkeys([Shape(32, 8, 128, 8), Shape(8, 1, 128, 4)], 50),
    Shape(28, 4, 128, 8): 100,
}
LONG, COUNTS = (16000, 40000, 131072, 250000), (15, 63, 255, 600)
SHORT = ((100, 100), (16, 512), (1000, 1000), (500, 2000))
SIZES = {"Under 25 us": (0, 25), "25 to 50": (25, 50), "50 to 100": (50, 100), "Over 100": (100, np.inf)}


@pytest.fixture(autouse=True)
def card(emulated):
    with driver.on_device(emulated.ordinal):
        yield


def ragged_steps():
    """One long sequence: first, in the middle, and last."""
    random = np.random.default_rng(0)
    for long, count, (least, most), place in product(LONG, COUNTS, SHORT, (0, 0.5, 1)):
        yield np.insert(random.integers(least, most + 1, count), int(place * count), long)


def worst(outcomes, least, most):
    sized = [outcome for outcome in outcomes if least <= outcome.ideal < most]
    if not sized:
        return ""
    _, busy, useful = np.min(sized, axis=0)
    return f"{busy:.1%} ({useful:.0%})" if busy >= 0.8 else f"**{busy:.1%}** ({useful:.0%})"


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_long_sequence_among_short_ones_keeps_the_card_busy(shape, stride):
    outcomes = [simulate(shape, lengths) for lengths in [*ragged_steps()][[*SHAPES].index(shape) % stride :: stride]]
    if stride == 1:
        publish("gpu-balance", str(shape), {title: worst(outcomes, *bounds) for title, bounds in SIZES.items()})
    assert min(outcome.busy for outcome in outcomes if outcome.ideal >= SHAPES[shape]) >= 0.8


@pytest.mark.parametrize("batch, length", [(1, 131072), (8, 4096), (9, 32768), (33, 4096), (34, 4096), (50, 4096)])
def test_equal_lengths_leave_no_thin_last_wave(batch, length):
    assert simulate(Shape(32, 8, 128), [length] * batch).useful >= 0.8


@pytest.mark.parametrize("seed", range(12))
def test_items_cover_each_tile_once_and_their_partial_results_have_room(seed):
    random = np.random.default_rng(seed)
    batch, device = int(random.choice([2, 9, 300])), replace(H100, multiprocessors=int(random.choice([2, 20, 132])))
    counts = random.choice([0, 1, 3, 40, 200], batch, p=[0.1, 0.4, 0.2, 0.2, 0.1])
    lengths = counts + (2 ** random.uniform(0, 17, batch)).astype(int)
    plan = plan_of(Shape(8, 2, 128, int(counts.sum()) // batch + 2), lengths, device)
    rules = ScheduleConstants.from_buffer_copy(plan.launches[0].constants).rules
    for queue, rule in enumerate(rules[: plan.launches[0].grid[0]]):
        items = scheduled(plan, queue, seq_lens=lengths, cu_seqlens_q=np.cumsum([0, *counts]))
        items = items[items["sequence"] < batch]  # without the padding
        splits = dict(items[["sequence", "splits"]].tolist())
        assert sorted(items[["sequence", "row_tile", "split"]].tolist()) == [
            (sequence, tile, split)
            for sequence, rows in enumerate(4 * counts)
            if rule.min_rows <= rows <= rule.max_rows
            for tile, split in product(range(-(-rows // rule.tile_rows)), range(splits[sequence]))
        ]
        places = (items["first_partial"] + items["split"])[items["splits"] > 1]
        assert sorted(places) == list(range(len(places)))
        assert len(places) <= rule.split_budget


def test_splits_give_way_when_their_results_have_no_room():
    lengths = [*range(100000, 250000, 1000)]
    plan = plan_of(Shape(8, 1, 128), lengths)
    constants = ScheduleConstants.from_buffer_copy(plan.launches[0].constants)
    rule, indices = constants.rules[0], {"seq_lens": lengths, "cu_seqlens_q": range(151)}
    rule.split_budget = rule.wave + 10
    tight = replace(plan, launches=(replace(plan.launches[0], constants=bytes(constants)), *plan.launches[1:]))
    with_room, without = (scheduled(each, **indices) for each in (plan, tight))
    assert np.count_nonzero(without["splits"] > 1) <= rule.split_budget < np.count_nonzero(with_room["splits"] > 1)
    assert len(without) == sum(dict(without[["sequence", "splits"]].tolist()).values())
    assert set(without["sequence"]) == set(range(150))


@pytest.mark.parametrize("multiprocessors, length", [(9, 4400), (132, 257 * 256)])
def test_many_splits_merge_in_groups_to_the_same_bits_in_any_order(emulated, monkeypatch, multiprocessors, length):
    """17 splits leave one alone in its group, and 257 make three levels."""
    monkeypatch.setattr(driver, "device_facts", lambda _: replace(H100, multiprocessors=multiprocessors))
    inputs = attention_inputs([length, 3], heads=(12, 1), sizes=(64, 64), dtype=FLOAT16)
    items = scheduled(
        plan_of(Shape(12, 1, 64), [length, 3], driver.device_facts(0)), seq_lens=[length, 3], cu_seqlens_q=[0, 1, 2]
    )
    assert items["splits"].max() in (17, 257)
    check(emulated, "XQAAttention", inputs, return_lse=1, sinks=[1.0] * 12)
    with emulator.block_order(seed=1):
        shuffled = emulated("XQAAttention", inputs)
    assert np.array_equal(shuffled, emulated("XQAAttention", inputs))
