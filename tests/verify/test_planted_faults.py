"""`compare` passes whole models of every kind, and fails each planted fault by its logits alone."""

from functools import cache, partial
from itertools import product

import numpy as np
import pytest
from onnx import TensorProto

from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import MODEL
from kvplug_export import export, rewrite
from kvplug_export.verify.checks import check_experts, check_logits
from kvplug_export.verify.sequences import SAMPLE
from support import faults
from support.commands import run_json
from support.decoders import HEADS, SIZE, Decoder, save, unchanged, windowed
from support.models import GROUPED, byte_tokenizer, save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kvplug.ort.session.UpcastWarning")]

WINDOW = 16
WHOLE_BLOCKS = {"hidden_size": 96, "initializer_range": 0.1}  # so that every matrix can be int4
EXPORTS = {
    "float32": ("mistral", {}),
    "float16": ("mistral", {"dtype": "float16"}),
    "bfloat16": ("mistral", {"dtype": "bfloat16"}),
    "int8 cache": ("mistral", {"kv_cache": "int8"}),
    "int4 weights": ("mistral", {"weights": "int4"}),
    "experts": ("mixtral", {}),
    "bfloat16 experts": ("mixtral", {"dtype": "bfloat16"}),
    "int8 experts": ("mixtral", {"weights": "int8"}),
}
REWRITES = {"rewritten": np.float32, "rewritten float16": np.float16}
MODELS = [*EXPORTS, *REWRITES]
# Each has little that one of the others does not.
ALIKE = ("float16", "bfloat16 experts", "int8 experts", "rewritten")
COMMON_FAULTS = [faults.zeroed_weights, faults.zeroed_layer, faults.wrong_rope_theta, faults.window_off_by_one]
CASES = [
    *product(MODELS, COMMON_FAULTS),
    *((name, faults.zeroed_expert) for name in MODELS if "experts" in name),
    ("int8 cache", faults.swapped_cache_scales),
    ("int4 weights", faults.swapped_weight_scales),
    ("int8 experts", faults.swapped_weight_scales),
]


def case(name, *more):
    return pytest.param(name, *more, marks=[pytest.mark.exhaustive] if name in ALIKE else [])


def rotary_attention(g, hidden):
    positions = g("Unsqueeze", g("Cast", g.positions, to=TensorProto.FLOAT), [1, 3])
    angles = g("Mul", positions, np.tile(1e4 ** -np.linspace(0, 1, SIZE // 2, endpoint=False, dtype=np.float32), 2))
    cos, sin = (g("Cast", g(op, angles), to=g.type) for op in ("Cos", "Sin"))

    def rotated(heads):
        left, right = g("Split", heads, axis=3, num_outputs=2, outputs=2)
        return g("Add", g("Mul", heads, cos), g("Mul", g("Concat", g("Neg", right), left, axis=3), sin))

    query = rotated(g.heads_of(hidden, HEADS))
    keys = g.repeated(g.present(g("Concat", g.past_input(), rotated(g.heads_of(hidden, g.kv_heads)), axis=2)))
    scores = g("Mul", g("MatMul", query, g("Transpose", keys, perm=[0, 1, 3, 2])), g.number(0.25))
    return g.joined(g("MatMul", g("Softmax", g("Add", scores, g.bias()), axis=-1), g.repeated(g.cached(hidden))))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def made(name):
        root = tmp_path_factory.mktemp("whole")
        if name in REWRITES:
            decoder = Decoder(rotary_attention, windowed(WINDOW), embed=unchanged, dtype=REWRITES[name])
            rewrite(save(decoder.model(), root / "source"), root / "out", max_context=200)
            return root / "out"
        model_type, options = EXPORTS[name]
        rope = {"rope_type": "default", "rope_theta": 1e4}
        sizes = GROUPED | (WHOLE_BLOCKS if "weights" in options else {})
        source = save_model(root / "source", model_type, **sizes, sliding_window=WINDOW, rope_parameters=rope)
        byte_tokenizer().save_pretrained(source)
        if options.keys() - {"dtype"}:
            (root / "text").write_text(SAMPLE.read_text(encoding="utf-8")[:1500], encoding="utf-8")
            options = options | {"text": root / "text"}
        export(source, root / "out", **options)
        return root / "out"

    return made


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 20), marks=pytest.mark.exhaustive)], ids=str)
@pytest.mark.parametrize("name", [case(name) for name in MODELS])
def test_a_whole_model_passes_at_twenty_seeds(made, name, seeds):
    for seed in seeds:
        assert run_json("compare", made(name), "--backend", "cpu", "--seed", seed)["result"] == "passed"


@pytest.mark.parametrize("name", [case(name) for name in MODELS])
def test_a_whole_model_passes_on_other_kernels_than_those_that_made_it(made, name, monkeypatch):
    folder = made(name)
    monkeypatch.setenv("KVPLUG_CPU_ISA", "portable")
    assert run_json("compare", folder, "--backend", "cpu")["result"] == "passed"


@pytest.mark.parametrize(
    "name, fault", [case(*each) for each in CASES], ids=lambda value: getattr(value, "__name__", value)
)
def test_a_fault_fails_by_the_logits(made, tmp_path, name, fault):
    report = run_json("compare", faults.planted(fault, made(name), tmp_path), "--backend", "cpu", status=1)
    results = {check["name"]: check["result"] for check in report["checks"]}
    assert (results["sequences"], results["attributes"], results["files"]) == ("failed", "passed", "passed")
    assert (report["passed"], report["result"]) == (False, "failed")


@pytest.mark.parametrize("name", [case("experts"), case("bfloat16 experts")])
def test_zeroing_any_matrix_of_any_expert_fails(made, tmp_path, name):
    for stack, expert in product(range(4), range(8)):
        faults.planted(partial(faults.zeroed_expert, stack=stack, expert=expert), made(name), tmp_path)
        assert check_logits(tmp_path / MODEL, "cpu", CpuModel(tmp_path)).result == "failed", (stack, expert)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {}], ids=str)
def test_an_expert_that_the_text_hardly_uses_is_checked_too(tmp_path, options):
    settings = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    source = save_model(tmp_path / "source", "qwen3_moe", **GROUPED, **settings)
    byte_tokenizer().save_pretrained(source)
    export(source, whole := tmp_path / "whole", **options)
    assert check_experts(whole / MODEL).result == "passed"
    for expert in range(32):
        wrong = faults.planted(partial(faults.zeroed_expert, expert=expert), whole, tmp_path / "wrong")
        assert check_experts(wrong / MODEL).result == "failed", expert
    checks = run_json("compare", wrong, "--backend", "cpu", status=1)["checks"]
    assert [check["result"] for check in checks if check["name"] == "experts"] == ["failed"]
