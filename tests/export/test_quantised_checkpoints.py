"""A quantised checkpoint's numbers are read as they are, or it is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import (
    QUERY,
    early_refusal,
    edit_config,
    edit_tensors,
    late_refusal,
    previewed,
    tensors_of,
)
from support.models import save_model
from support.quantised import (
    FORMATS,
    GPT_OSS,
    SIZES,
    Gptq,
    Packed,
    holds,
    mxfp4_experts,
    quantise_modules,
    quantised_copy,
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("plain"), "llama", **SIZES, num_hidden_layers=1)


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "source")


def declare(folder, form, **changes):
    edit_config(folder, quantization_config=form.settings() | changes)


def assert_reads(folder, numbers):
    tensors = tensors_of(folder)
    assert numbers
    for name, matrix in numbers.items():
        assert torch.equal(tensors[name].read(), matrix.weight), name
    return tensors


# Formats


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_is_read_exactly(folder, plain, form):
    numbers = quantise_modules(folder, FORMATS[form])
    tensors = assert_reads(folder, numbers)
    assert tensors.keys() == load_file(plain / "model.safetensors").keys()
    assert tensors["lm_head.weight"].quantised() is None
    assert not hasattr(previewed(folder)[1].config, "quantization_config")
    for name, expected in numbers.items():
        matrix, layout = tensors[name].quantised(), tensors[name].layout
        assert holds(matrix, expected)
        assert (matrix.values.dtype, matrix.scales.dtype) == (layout.values, layout.scales)
        assert layout.block_size == matrix.block_size
        assert layout.has_zero_points == (matrix.zero_points is not None) == bool(expected.zeros.any())
        assert layout.has_order == (matrix.order is not None) == ("ordered" in form)
        for rows in (slice(3, 21), slice(25, 40), slice(31, 1000)):
            assert torch.equal(tensors[name].read(rows), expected.weight[rows])


@pytest.mark.parametrize("form, values", [("gptq-2", "int4"), ("gptq-3", "int4"), ("awq", "int4"), ("mxfp4", "int8")])
def test_values_take_the_smallest_type_that_holds_them(folder, form, values):
    quantise_modules(folder, FORMATS[form], ends="q_proj")
    assert tensors_of(folder)[f"{QUERY}.weight"].layout.values.name == values


def test_stacks_of_mxfp4_experts_are_read_exactly(tmp_path):
    weights = mxfp4_experts(save_model(tmp_path, "gpt_oss", **GPT_OSS))
    tensors = tensors_of(tmp_path)
    for name, weight in weights.items():
        assert torch.equal(tensors[name].read(), weight)
        assert torch.equal(tensors[name].read(slice(1, 3)), weight[1:3])
    name = f"{min(weights)}_scales"
    edit_tensors(tmp_path, {name: torch.full_like(load_file(tmp_path / "model.safetensors")[name], 255)})
    assert "are not all finite" in late_refusal(tmp_path)
    edit_tensors(tmp_path, {name: None})
    assert f"it lacks {name}," in early_refusal(tmp_path)


def test_gptq_of_a_conv1d_has_its_inputs_first(tmp_path):
    save_model(tmp_path, "gpt2", hidden_size=64, num_attention_heads=4, num_hidden_layers=1)
    numbers = quantise_modules(tmp_path, FORMATS["gptq-ordered"], ends=("c_attn", "c_proj"), inputs_first=True)
    tensors = tensors_of(tmp_path)
    for name, matrix in numbers.items():
        assert torch.equal(tensors[name].read(slice(5, 40)), matrix.weight.T[5:40])
        assert holds(tensors[name].quantised(), matrix)


def test_gptqmodels_settings_for_some_modules_are_applied(folder):
    numbers = quantise_modules(folder, Gptq(bits=8, size=16, sym=False), ends="down_proj")
    numbers |= quantise_modules(folder, Gptq(), ends="q_proj")
    assert "down_proj.qweight has the shape [24, 64], but" in early_refusal(folder)
    declare(folder, Gptq(), dynamic={"-:.*up_proj": {}, "+:.*down_proj": {"bits": 8, "group_size": 16, "sym": False}})
    assert_reads(folder, numbers)


def test_the_most_specific_of_several_groups_applies(folder):
    forms = {"Linear": Packed(), "re:.*self_attn": Packed(bits=8, size=-1), QUERY: Packed(bits=2, size=16)}
    numbers = {}
    for form, ends in zip(forms.values(), ("up_proj", "k_proj", "q_proj"), strict=True):
        numbers |= quantise_modules(folder, form, ends=ends)
    groups = {target: {"targets": [target], "weights": form.weights()} for target, form in forms.items()}
    declare(folder, Packed(), config_groups=groups)
    assert_reads(folder, numbers)
    del groups["Linear"]
    declare(folder, Packed(), config_groups=groups)
    assert "up_proj is quantised, but none of its config_groups targets it" in early_refusal(folder)


def test_the_biases_that_autogptq_adds_must_be_zeros(folder):
    numbers = quantise_modules(folder, Gptq(), ends="q_proj")
    edit_tensors(folder, {f"{QUERY}.bias": torch.zeros(64)})
    assert f"{QUERY}.bias" not in assert_reads(folder, numbers)
    edit_tensors(folder, {f"{QUERY}.bias": torch.ones(64)})
    assert f"would ignore {QUERY}.bias" in late_refusal(folder)


def test_scales_of_the_kv_cache_are_left_out(folder, plain):
    edit_tensors(folder, {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("k_scale", "v_proj.v_scale")})
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    assert tensors_of(folder).keys() == load_file(plain / "model.safetensors").keys()


# Declarations


@pytest.mark.parametrize(
    "form, file, content",
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt", "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_a_side_file_may_declare_the_scheme(folder, form, file, content):
    numbers = quantise_modules(folder, FORMATS[form], ends="q_proj")
    (folder / file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert_reads(folder, numbers)
    edit_config(folder, quantization_config=None)
    assert_reads(folder, numbers)


def test_declarations_must_agree(folder):
    quantise_modules(folder, Gptq(), ends="q_proj")
    (folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    words = "checkpoint_format is gptq in quantization_config in config.json, but gptq_v2 in quantize_config.json"
    assert words in early_refusal(folder)


def weights_with(**changes):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": Packed().weights() | changes}}}


@pytest.mark.parametrize(
    "form, changes, words",
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quantised with bitsandbytes, as quantization_config"),
        ("gptq", {"bits": 5}, "number of bits is 5"),
        ("gptq", {"bits": None}, "number of bits is None"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"group_size": "32"}, "group_size is '32'"),
        ("gptq", {"group_size": 16}, "scales has the shape [2, 64], but its quantisation scheme needs [4, 64]"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ format is marlin"),
        ("gptq", {"rotation": "hadamard"}, "the setting rotation"),
        ("gptq", {"dynamic": {"(": {}}}, "a faulty pattern"),
        ("awq", {"version": "gemv"}, "AWQ version is gemv"),
        ("awq", {"backend": "llm-awq"}, "packed for llm-awq"),
        ("packed", {"format": "nvfp4-pack-quantized"}, "format is nvfp4-pack-quantized"),
        ("packed", {"format": "marlin-24"}, "format is marlin-24"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity format is sparse-24-bitmask"),
        ("packed", {"transform_config": {"config_groups": {"R4": {}}}}, "the setting transform_config"),
        ("packed", weights_with(strategy="tensor_group"), "strategy is tensor_group"),
        ("packed", weights_with(num_bits=8), "weight_packed has the shape [64, 8], but"),
        ("packed", weights_with(symmetric=False), f"it lacks {QUERY}.weight_zero_point"),
        ("packed", weights_with(actorder="group"), f"it lacks {QUERY}.weight_g_idx"),
        ("modelopt", {"quant_algo": "NVFP4"}, "ModelOpt algorithm is NVFP4"),
        ("modelopt", {"quant_algo": "W4A16_AWQ", "pre_quant_scale": True}, "the setting pre_quant_scale"),
        ("fp8-block", {"weight_scale_semantics": "inverse"}, "the setting weight_scale_semantics"),
        ("fp8-block", {"weight_block_size": [64]}, "block size is [64]"),
    ],
)
def test_settings_that_are_not_applied_are_refused(folder, form, changes, words):
    quantise_modules(folder, FORMATS[form], ends="q_proj")
    declare(folder, FORMATS[form], **changes)
    assert words in early_refusal(folder)


# Tensors


@pytest.mark.parametrize(
    "form, leaf",
    [
        ("gptq", "scales"),
        ("gptq", "qzeros"),
        ("gptq-ordered", "g_idx"),
        ("awq", "scales"),
        ("packed", "weight_scale"),
        ("mxfp4", "weight_scale"),
        ("modelopt", "weight_scale"),
        ("fp8-block", "weight_scale_inv"),
    ],
)
@pytest.mark.fast
def test_a_missing_part_is_named(folder, form, leaf):
    quantise_modules(folder, FORMATS[form], ends="q_proj")
    edit_tensors(folder, {f"{QUERY}.{leaf}": None})
    assert f"it lacks {QUERY}.{leaf}, without which" in early_refusal(folder)


@pytest.mark.parametrize(
    "form, leaf, tensor, words",
    [
        ("modelopt", "pre_quant_scale", torch.ones(64), f"come with {QUERY}.pre_quant_scale, which kvplug does not"),
        ("gptq", "weight", torch.ones(64, 64), f"come with {QUERY}.weight,"),
        ("modelopt", "weight", torch.ones(64, 64), f"such as {QUERY}.weight_scale"),
        ("modelopt", "weight", torch.ones(64, 64).to(torch.float8_e5m2), "is stored as float8_e5m2, but"),
        ("gptq", "qweight", torch.ones(16, 64, dtype=torch.int16), "is stored as int16, but"),
        ("awq", "qweight", torch.ones(512, dtype=torch.int32), "needs 2 axes"),
    ],
)
def test_a_part_that_does_not_fit_is_named(folder, form, leaf, tensor, words):
    quantise_modules(folder, FORMATS[form], ends="q_proj")
    edit_tensors(folder, {f"{QUERY}.{leaf}": tensor})
    assert words in early_refusal(folder)


@pytest.mark.parametrize(
    "form, leaf, tensor, words",
    [
        ("gptq", "scales", torch.full((2, 64), torch.nan), "are not all finite"),
        ("gptq", "g_idx", torch.zeros(64, dtype=torch.int32), "does not make groups of 32 inputs"),
        ("gptq", "qzeros", torch.full((2, 8), 0x88888888).int(), "Correct sym or checkpoint_format"),
        ("gptq-ordered", "qzeros", torch.full((2, 8), -1).int(), "has a zero point of 0"),
        ("float-tensor", "weight_zero_point", torch.ones(1).to(torch.float8_e4m3fn), "in FP8 with zero points"),
    ],
)
def test_numbers_that_cannot_be_right_are_refused(plain, tmp_path, form, leaf, tensor, words):
    quantised_copy(plain, tmp_path / "source", FORMATS[form], ends="q_proj")
    edit_tensors(tmp_path / "source", {f"{QUERY}.{leaf}": tensor})
    assert words in late_refusal(tmp_path / "source")
