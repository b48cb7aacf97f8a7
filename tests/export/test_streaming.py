"""An export keeps the checkpoint's 16-bit weights, and never holds the model in memory."""

import math
import re

import numpy as np
import onnx_ir as ir
import pytest
import torch

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.dtypes import FLOAT32
from kvplug.graph.toolkit import FLOAT, matmul_weight, stored_weight, tensor_of
from kvplug.model.folder import MODEL, WEIGHTS
from kvplug.ort import session
from kvplug_bench.export.checkpoints import write_checkpoint
from kvplug_bench.export.peaks import export_peaks
from kvplug_export import export, lower, rewrite
from kvplug_export.io.onnx_files import load_model
from kvplug_export.precision.baseline import precision_of
from kvplug_export.verify.checks import check_logits
from support import faults
from support.decoders import Decoder, save
from support.models import DEEPSEEK, GROUPED, assert_passes_as_on_a_gpu, load_source, plain_run, save_model

pytestmark = pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")

TIED = GROUPED | {"num_hidden_layers": 1, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    stages = []
    export(save_model(root / "source", "llama", **TIED, dtype="bfloat16"), root / "out", progress=stages.append)
    return root / "source", root / "out", stages


def matrices(folder):
    graph = load_model(folder / MODEL).graph
    return [weight for node in graph if (weight := matmul_weight(node))]


def test_a_float32_export_stores_each_matrix_once_in_the_checkpoints_type(tied):
    source, folder, _ = tied
    model = load_model(folder / MODEL)
    assert precision_of(model) == FLOAT32
    assert {(weight.data.dtype, weight.dtype) for weight in matrices(folder)} == {(ir.DataType.BFLOAT16, FLOAT)}
    table = stored_weight(next(node for node in model.graph if node.op_type == "Gather").inputs[0])
    assert table.data.name == matrices(folder)[-1].data.name
    original = load_source(source)
    assert np.array_equal(tensor_of(table.data).numpy().astype(FLOAT32), original.lm_head.weight.detach())
    assert (folder / WEIGHTS).stat().st_size == sum(2 * each.numel() for each in original.parameters() if each.ndim > 1)


def test_it_is_lowered_and_its_faults_are_found(tied, tmp_path):
    _, folder, _ = tied
    lower(folder, tmp_path / "lowered")
    assert (tmp_path / "lowered" / WEIGHTS).stat().st_size == (folder / WEIGHTS).stat().st_size
    for model in (CpuModel(tmp_path / "lowered"), plain_run(folder, tmp_path / "plain")):
        assert check_logits(folder / MODEL, "cpu", model).result == "passed"
    wrong = faults.planted(faults.zeroed_layer, folder, tmp_path / "wrong")
    assert check_logits(wrong / MODEL, "cpu", CpuModel(wrong)).result == "failed"


def test_each_long_stage_counts(tied):
    *_, stages = tied
    assert {
        "Running the source model: step 3 of 3, layer 1 of 1",
        "Tracing it to ONNX: layer 1 of 1",
        "Writing the model: tensor 8 of 8",
        "Checking the result against its source: position 380 of 380",
    } <= set(stages)


def test_the_other_16_bit_type_is_converted_and_stays_tied(tied, tmp_path):
    source, folder, _ = tied
    export(source, tmp_path / "out", dtype="float16")
    assert {weight.data.dtype for weight in matrices(tmp_path / "out")} == {ir.DataType.FLOAT16}
    assert (tmp_path / "out" / WEIGHTS).stat().st_size == (folder / WEIGHTS).stat().st_size
    assert_passes_as_on_a_gpu(source, tmp_path / "out", tmp_path / "plain")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_experts_and_latent_attention_are_stored_in_16_bits_too(tmp_path, stored, dtype):
    export(save_model(tmp_path / "source", "deepseek_v3", **DEEPSEEK, dtype=stored), tmp_path / "out", dtype=dtype)
    stacks = [weight.data.dtype.numpy().name for weight in matrices(tmp_path / "out") if len(weight.shape) == 3]
    assert set(stacks) == {stored if dtype == "float32" else dtype}


@pytest.mark.parametrize("front_end", ["export", "rewrite"])
def test_every_stage_gets_the_threads(tied, tmp_path, monkeypatch, front_end):
    seen = set()

    class Session(session.runtime().InferenceSession):
        def __init__(self, model, options, *others, **named):
            seen.add(options.intra_op_num_threads)
            super().__init__(model, options, *others, **named)

    monkeypatch.setattr(session.runtime(), "InferenceSession", Session)
    before = torch.get_num_threads()
    if front_end == "export":
        in_torch = {}
        options = {"progress": lambda stage: in_torch.update({stage: torch.get_num_threads()})}
        export(tied[0], tmp_path / "out", dtype="float16", threads=3, **options)
        assert in_torch["Running the source model"] == 3
    else:
        rewrite(save(Decoder(layers=1).model(), tmp_path / "source"), tmp_path / "out", threads=3)
    assert seen == {3}
    assert torch.get_num_threads() == before


def test_a_bad_number_of_threads_is_refused(tmp_path):
    with pytest.raises(KvplugError, match="threads is 0"):
        export("unused", tmp_path / "out", threads=0)


@pytest.mark.slow
def test_no_stage_holds_the_weights_and_the_estimate_is_enough(tmp_path):
    sizes = {"vocab_size": 2**16, "hidden_size": 1024, "intermediate_size": 2**14, "num_attention_heads": 8}
    parameters = write_checkpoint(tmp_path / "source", **sizes, num_hidden_layers=2, max_position_embeddings=24)
    peaks = export_peaks(tmp_path / "source", tmp_path / "out", ["--threads", "1"])
    stage = next(stage for stage in peaks if "needs" in stage)
    estimate, unit = re.search(r"([\d.]+) (MiB|GiB) of memory", stage).groups()
    assert max(peaks.values()) - peaks[stage] < 2 * parameters
    assert max(peaks.values()) < math.ldexp(float(estimate), {"MiB": 20, "GiB": 30}[unit])
