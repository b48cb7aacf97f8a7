"""The pipeline and the checks, on a model that has pools of recurrent states and no cache."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from kvplug import KvplugError
from kvplug.backends.cpu import CpuModel
from kvplug.graph.toolkit import FLOAT, Builder, kind
from kvplug.model.folder import MODEL, read_manifest
from kvplug.model.spec import ModelSpec, PoolSpec, cache_output
from kvplug.ops import DOMAIN, OPSET, reference
from kvplug.testing.backends import one_node_model
from kvplug.testing.inputs import attention_inputs
from kvplug_export.io.sidecars import TextFiles
from kvplug_export.pipeline import Converted, make_folder
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.checks import check_logits
from kvplug_export.verify.model_inputs import ModelInputs
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import Row
from kvplug_export.verify.sequences import check_passages, random_corpus
from support.commands import run_json

pytestmark = pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")

VOCABULARY, HEADS, SIZE, KERNEL = 64, 2, 16, 4
WIDTH = HEADS * SIZE
POOLS = [PoolSpec("conv", 0, (KERNEL - 1, WIDTH)), PoolSpec("recurrent", 0, (HEADS, SIZE, SIZE))]
SPEC = ModelSpec((), (), VOCABULARY, 48, POOLS)
SHAPES = {"table": (VOCABULARY, WIDTH), "taps": (WIDTH, KERNEL), "gate": (WIDTH, HEADS), "head": (WIDTH, VOCABULARY)}
GENERATOR = np.random.default_rng(0)
WEIGHTS = {name: GENERATOR.standard_normal(shape, np.float32) / 2 for name, shape in SHAPES.items()}


def source_rows(passages, dtype="float32"):
    """Run each passage whole through the ops' NumPy definitions, with the weights rounded to `dtype`."""
    weights = {name: weight.astype(dtype).astype(np.float32) for name, weight in WEIGHTS.items()}
    conv_pool, recurrent_pool = (np.zeros(pool.shape(1), np.float32) for pool in POOLS)
    for index, (tokens, _) in enumerate(passages):
        slots = [np.array(each, np.int32) for each in ([-1], [-1] * len(tokens), [0, len(tokens)])]
        hidden = weights["table"][tokens]
        mixed, _ = reference("CausalConv1d", hidden, weights["taps"], conv_pool, *slots)
        heads = mixed.reshape(-1, HEADS, SIZE)
        log_decay = -np.abs(hidden @ weights["gate"]) / 8
        output, _ = reference("GatedLinearAttention", heads, heads, heads, log_decay, recurrent_pool, *slots, l2_norm=1)
        for position, logits in enumerate(output.reshape(-1, WIDTH) @ weights["head"]):
            yield Row(index, position, logits)


def recurrent_graph(forgets):
    """If it `forgets`, each step starts from zeros, which a single prefill cannot show."""
    step = {name: ir.val(name, ir.DataType.from_numpy(spec.dtype), spec.symbols) for name, spec in SPEC.inputs.items()}
    pools = [ir.val(pool.name, FLOAT, pool.symbols) for pool in POOLS]
    graph = ir.Graph([*step.values(), *pools], [], nodes=[], opset_imports={"": 21, DOMAIN: OPSET}, name="recurrent")
    op = Builder(graph)
    reads = op("Min", step["initial_state_slots"], np.int32(-1)) if forgets else step["initial_state_slots"]
    slots = reads, step["state_slot_mapping"], step["cu_seqlens_q"]
    hidden = op("Gather", WEIGHTS["table"], step["input_ids"])
    mixed, conv = op.many("kvplug.CausalConv1d", 2, hidden, WEIGHTS["taps"], pools[0], *slots)
    heads = op("Reshape", mixed, [-1, HEADS, SIZE])
    log_decay = op("Div", op("Abs", op("MatMul", hidden, WEIGHTS["gate"])), -8.0)
    operands = heads, heads, heads, log_decay, pools[1], *slots
    output, recurrent = op.many("kvplug.GatedLinearAttention", 2, *operands, l2_norm=1)
    logits = op("MatMul", op("Gather", op("Reshape", output, [-1, WIDTH]), step["logit_rows"]), WEIGHTS["head"])
    declared = [("logits", ["rows", VOCABULARY]), *((cache_output(pool.name), pool.symbols) for pool in POOLS)]
    for value, (name, shape) in zip((logits, conv, recurrent), declared, strict=True):
        value.name = name
        value.type = ir.TensorType(FLOAT)
        value.shape = ir.Shape(shape)
        graph.outputs.append(value)
    return ir.Model(graph, ir_version=10)


class RecurrentFrontEnd:
    refusal = KvplugError

    def __init__(self, dtype, forgets):
        self.dtype = dtype
        self.forgets = forgets

    def read_text_files(self):
        return TextFiles({}, [], {})

    def convert(self, folder):
        passages = check_passages(random_corpus(VOCABULARY), SPEC.max_context)
        source = Reference.of(passages, source_rows(passages))
        if self.dtype != "float32":
            source.noise[self.dtype] = source.distances(source_rows(passages, self.dtype))
        return Converted(recurrent_graph(self.forgets), SPEC, self.dtype, "recurrent", HEADS, source)

    def remedy(self, verdict):
        return ""


def exported(folder, dtype="float32", forgets=False):
    make_folder(RecurrentFrontEnd(dtype, forgets), folder, Quantisation(None, None, None), lambda stage: None)
    return folder


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_it_passes_the_self_check_and_compare_with_float32_pools_and_gates(tmp_path, dtype):
    folder = exported(tmp_path / "out", dtype)
    manifest = read_manifest(folder)
    assert (list(manifest.pools), list(manifest.caches), manifest.layers) == (POOLS, [], 1)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(folder / MODEL)))
    node = next(node for node in model.graph if node.op_type == "GatedLinearAttention")
    query, _, _, log_decay, pool, *_ = node.inputs
    assert [value.dtype.numpy().name for value in (query, log_decay, pool)] == [dtype, "float32", "float32"]
    assert kind(log_decay.producer()) == "Div"
    assert run_json("compare", folder, "--backend", "cpu")["passed"]


def test_a_model_that_forgets_its_state_between_steps_fails_the_self_check(tmp_path):
    with pytest.raises(KvplugError, match="its logits differ from the source's"):
        exported(tmp_path / "out", forgets=True)


def test_a_back_end_with_one_slot_takes_the_passages_in_turn(tmp_path):
    class OneSlot(CpuModel):
        @property
        def limits(self):
            return super().limits._replace(max_slots=1)

        def runner(self, num_blocks, num_slots=1):
            assert num_slots == 1
            return super().runner(num_blocks, num_slots)

    folder = exported(tmp_path / "out")
    check = check_logits(folder / MODEL, "cpu", OneSlot(folder))
    assert (check.result, check.compared) == ("passed", 48 + 48 + 20)


def test_an_input_has_the_dimensions_of_the_op_that_reads_it():
    graph = ir.from_proto(one_node_model("XQAAttention", attention_inputs([9]))).graph
    names = {dim.name for dim, _ in ModelInputs(graph).named_sizes()}
    assert "num_heads" in names and "key_heads" not in names
    sizes = {dim.name: size for dim, size in ModelInputs(recurrent_graph(False).graph).named_sizes()}
    assert (sizes["history"], sizes["value_heads"]) == (KERNEL - 1, HEADS)
