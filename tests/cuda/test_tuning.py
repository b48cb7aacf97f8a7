"""`bench --tune` and its store. The candidates run in the emulator, whose times mean nothing, so these are scripted."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import emulator
from kvplug import KvplugError
from kvplug.backends import precompile
from kvplug.cuda import driver, tuning
from kvplug.cuda.device import Device
from kvplug.cuda.plans.tiling import TILE_ROWS, choices, choose_tiling
from kvplug.cuda.plans.variant import Variant
from kvplug.cuda.tuning import Subject, TuningWarning
from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT16
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import attention_inputs, mla_decode_inputs, mla_prefill_inputs
from kvplug.testing.judge import assert_same, check
from kvplug.trt.builder import build_engine
from kvplug.trt.engine import Engine
from kvplug_bench.gpu import ours, suite, sweep
from support.backends import described
from support.commands import run, run_json

OP = "XQAAttention"
DECODE = Subject(Variant(OP, FLOAT16, FLOAT16, 64, 64), 16)
DEFAULT, OTHER = (f"1x16 rows, {tile} stages, split cost 1" for tile in ("4x32 keys, 3", "8x16 keys, 2"))
FEWER_SPLITS = OTHER.replace("cost 1", "cost 16")
TUNE = ["bench", "--device", "cuda", "--tune", "--shape", "8/2/64", "--context", 40, "--batch", 1, "--rounds", 1]
TUNE += ["--only", DECODE.key]
STEP = attention_inputs([700, 9], heads=(8, 2), sizes=(64, 64), dtype=FLOAT16)
as_a_new_process = driver._card_facts.cache_clear


@pytest.fixture
def store(emulated, monkeypatch, tmp_path):
    """The path of the card's file, which is not there yet."""
    monkeypatch.setattr(tuning, "_folder", lambda: tmp_path / "tuning")
    path = tuning.store_path(driver.device_facts(0), driver.device_name(0))
    as_a_new_process()
    yield path
    as_a_new_process()


@pytest.fixture
def seconds(monkeypatch):
    """Each candidate's time, or its time in each round. The sweep is cut down to three candidates."""
    times = dict.fromkeys([DEFAULT, OTHER, FEWER_SPLITS], 1.0)
    monkeypatch.setattr(suite, "MAX_COPIES", 1)
    monkeypatch.setattr(ours, "MIN_STEPS", 1)
    monkeypatch.setattr(sweep, "choices", lambda *given: {name: choices(*given)[name] for name in times})
    monkeypatch.setattr(sweep, "measure", lambda timed, n, _: {name: np.resize(times[name], n) for name in timed})
    return times


def save(path, name, subject=DECODE):
    tuning.update_store(path, Device(90), {subject: name})
    as_a_new_process()


def threads_of(attend):
    """The default has 128, and OTHER 256."""
    with emulator.profile() as launches:
        attend()
    return launches[1].block[0]


def test_the_winner_is_stored_and_a_new_process_runs_it(emulated, store, seconds):
    seconds |= {OTHER: 0.8, FEWER_SPLITS: 0.5}
    report = run_json(*TUNE)
    (result,) = report["results"]
    assert (result["best"], result["tried"], result["stored"]) == (FEWER_SPLITS, 3, True)
    assert (result["speedup"], report["store"]) == (pytest.approx(2), str(store))
    assert threads_of(lambda: check(emulated, OP, STEP)) == 128
    as_a_new_process()
    assert threads_of(lambda: check(emulated, OP, STEP)) == 256
    assert choose_tiling(*DECODE, driver.device_facts(0)).split_cost == 16
    assert driver.device_facts(emulator.CARDS[80]).tuned == ()


@pytest.mark.parametrize("times", [0.99, [0.5, 0.5, 1.1]], ids=["small", "not in every round"])
def test_a_doubtful_gain_puts_the_default_back(store, seconds, times):
    save(store, OTHER)
    seconds[OTHER] = times
    assert "0 stored in" in run(*TUNE).stdout
    assert json.loads(store.read_text()) == []


def test_a_gain_that_costs_one_workload_is_not_stored(store, seconds, monkeypatch):
    def timed(self, work, names, rounds):
        return {name: np.full(rounds, 1 if name == DEFAULT else {40: 1.1, 320: 0.1}[work.context]) for name in names}

    monkeypatch.setattr(sweep.Sweep, "_time", timed)
    assert run_json(*TUNE)["results"][0]["best"] == DEFAULT


@pytest.mark.parametrize("fault", ["another scale", "no launch"])
@pytest.mark.parametrize("wrong", [OTHER, DEFAULT], ids=["candidate", "default"])
def test_a_wrong_result_is_reported_and_never_stored_however_fast(store, seconds, monkeypatch, fault, wrong):
    def planned(op, specs, settings, device):
        call, plan = right(op, specs, settings, device)
        if device.tuned[0][1] != wrong:
            return call, plan
        return (
            (call, replace(plan, launches=())) if fault == "no launch" else right(op, specs, (("scale", 0.1),), device)
        )

    right, seconds[wrong] = ours.planned, 0.1
    monkeypatch.setattr(ours, "planned", planned)
    result = run(*TUNE)
    assert result.exit_code == 1
    assert f"FAILED {DECODE.key}{f', {OTHER}' * (wrong == OTHER)}: decode 8/2/64, 1 x 40: " in result.stdout
    assert tuning.read_store(store, Device(90)) == ({}, [])


def test_the_sweep_times_with_the_cards_events(store, seconds, monkeypatch):
    monkeypatch.setattr(sweep, "measure", suite.measure)
    (result,) = run_json(*TUNE)["results"]
    assert 0 < result["speedup_range"][0] <= result["speedup"] <= result["speedup_range"][1]


def test_bad_options_and_a_store_that_cannot_be_written_fail_before_the_sweep(store, monkeypatch):
    monkeypatch.setattr(sweep.Sweep, "run", None)
    assert "--tune does not apply to --backend cpu" in run_json("bench", "--tune", status=1)["error"]
    assert "There is nothing to tune" in run_json(*TUNE[:-1], "no such op", status=1)["error"]
    store.parent.write_text("a file")
    assert f"Cannot write {store}" in run_json(*TUNE, status=1)["error"]


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda text: text[:50], "cannot be read"),
        (lambda text: "{}", "cannot be read .it is not a list"),
        (lambda text: "[[1]]", "Entry 0 of"),
        (lambda text: text.replace("2 stages", "99 stages"), "is not a choice that fits this card"),
        (lambda text: text.replace("64", '"64"'), "Entry 0 of"),
        (lambda text: text.replace("64", "64.0"), "Entry 0 of"),
        (lambda text: text.replace("64", "0").replace("2 stages", "9 stages"), "Entry 0 of"),
        (lambda text: text.replace("float16", "half"), "Entry 0 of"),
    ],
)
def test_a_damaged_store_is_named_and_the_defaults_run(emulated, store, damage, words):
    save(store, OTHER)
    store.write_text(damage(store.read_text()))
    with pytest.warns(TuningWarning, match=f"{words}.* or delete the file") as caught:
        assert threads_of(lambda: check(emulated, OP, STEP)) == 128
    assert [str(store) in str(warning.message) for warning in caught] == [True]
    save(store, OTHER)
    assert tuning.read_store(store, Device(90)) == ({DECODE: OTHER}, [])


def test_a_store_for_other_kernels_is_named_and_one_for_another_card_is_not_read(store, monkeypatch):
    save(store, OTHER)
    whole = driver.device_facts(0)
    assert tuning.applied(replace(whole, multiprocessors=16), driver.device_name(0)).tuned == ()
    assert tuning.applied(whole, "another card").tuned == ()
    monkeypatch.setattr(tuning, "_sources_digest", lambda: "later")
    with pytest.warns(TuningWarning, match="was tuned for other kernels"):
        assert tuning.applied(whole, driver.device_name(0)).tuned == ()


def test_doctor_says_what_is_in_use(store):
    save(store, OTHER)
    assert f"1 tuned choices are in use, from {store}" in str(run_json("doctor")["checks"]["tuning"])
    store.write_text("[")
    assert f"{store} cannot be read" in str(run_json("doctor")["checks"]["tuning"])


def test_writers_keep_each_others_choices_and_a_failed_one_changes_nothing(store, monkeypatch):
    subjects = [DECODE._replace(variant=replace(DECODE.variant, value_size=size)) for size in range(8, 65, 8)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda subject: save(store, OTHER, subject), subjects))
    before = tuning.read_store(store, Device(90))
    assert before.choices == dict.fromkeys(subjects, OTHER)

    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(KvplugError, match="No space left"):
        save(store, None)
    assert tuning.read_store(store, Device(90)) == before


@pytest.mark.parametrize("built, later, threads", [(OTHER, None, 256), (None, OTHER, 128)])
def test_an_engine_keeps_the_choices_of_its_build(stand_in, store, built, later, threads):
    save(store, built)
    model = one_node_model(OP, STEP)
    model.graph.output[0].CopyFrom(described("output", STEP["query"]))
    serialised, expected = build_engine(model.SerializeToString(), []), stand_in(OP, STEP)
    save(store, later)
    engine = Engine(serialised)
    assert threads_of(lambda: assert_same([*engine.run(STEP).values()], expected)) == threads


def test_precompiling_covers_a_host_with_the_store_and_one_without(store, monkeypatch):
    save(store, OTHER)
    compiled = []
    monkeypatch.setattr(precompile, "precompile_kernel", lambda kernel: compiled.append(kernel) or store)
    run_json("precompile", "--head-size", 64, "--dtype", "float16", "--arch", 90)
    wanted = {choose_tiling(*DECODE, device).kernel for device in (Device(90), driver.device_facts(0))}
    assert len(wanted & set(compiled)) == 2


VARIANTS = [
    Variant(OP, FLOAT16, FLOAT16, 128, 128),
    Variant(OP, BFLOAT16, FLOAT8, 64, 64),
    Variant("MLADecode", FLOAT16, FLOAT16, 576, 512),
    Variant("MLAPrefill", BFLOAT16, BFLOAT16, 128, 128, 64, 576),
]


@pytest.mark.parametrize("architecture", [80, 86, 90])
def test_every_choice_fits_its_card_and_the_first_is_the_default(architecture):
    card = Device(architecture)
    for subject in (Subject(variant, height) for variant in VARIANTS for height in TILE_ROWS):
        tuned = (replace(card, tuned=((subject.key, name),)) for name in choices(*subject, card) if name.endswith(" 1"))
        tilings = [choose_tiling(*subject, device) for device in tuned]
        assert tilings[0] == choose_tiling(*subject, card)
        assert len(set(tilings)) == len(tilings)
        assert all(tiling.shared_bytes <= card.shared_bytes(tiling.resident_blocks) for tiling in tilings)


def shapes_of_tiles():
    """Each way to share out a tile once, with the numbers of stages in turn."""
    for variant in VARIANTS:
        shapes = {}
        for height in TILE_ROWS:
            for name, choice in choices(variant, height, Device(90)).items():
                shapes.setdefault(replace(choice.warps, stages=0), []).append((Subject(variant, height), name))
        yield from (each[index % len(each)] for index, each in enumerate(shapes.values()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("subject, name", [*shapes_of_tiles()], ids=lambda value: getattr(value, "key", value))
def test_a_candidate_is_right_on_steps_that_the_sweep_does_not_try(emulated, store, subject, name):
    """Ragged, with padding, a window and, where the op has them, trees."""
    save(store, name, subject)
    variant, tokens = subject.variant, subject.height // 4 - 1
    step = [701, 77, 0], [tokens, tokens - 1, 0]
    options, attributes = {"dtype": variant.activation, "cache": variant.cache, "window": 600, "padding": 1}, {}
    if variant.is_packed:
        inputs = mla_prefill_inputs(*step, heads=(4, 1), sizes=(128, 64, 128, 512), **options)
    elif variant.is_latent:
        inputs, attributes = mla_decode_inputs(*step, size=576, tree_words=1, **options), {"latent_size": 512}
    else:
        inputs = attention_inputs(*step, heads=(4, 1), sizes=(variant.key_size,) * 2, tree_words=1, **options)
    with emulator.profile() as launches:
        check(emulated, variant.op, inputs, window=600, scale=0.05, return_lse=1, **attributes)
    assert choose_tiling(*subject, driver.device_facts(0)).shared_bytes in [each.shared_bytes for each in launches]
