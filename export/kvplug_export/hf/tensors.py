"""Checking that a checkpoint's tensors are those of the model that its configuration describes."""

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from kvplug_export.hf import quantised
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.weight_files import Header, StoredTensors

FLOAT_TYPES = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
MXFP4_BLOCK = 32  # values that share a scale
# Tables and masks that older code saved, and that follow from the configuration.
STALE_BUFFER = re.compile(
    r"(inv_freq|\bposition_ids|\b(cos|sin)_cached|\bmasked_bias|\bcausal_mask|\b(attn|attention)\.bias)$"
)
# Towers for other inputs than text, and multi-token prediction. The name must come before any layer's number.
OTHER_PART = re.compile(r"\D*(\b|_)(vision|visual|image|audio|speech|multi_modal|mm_projector|vqmodel|mtp)(\b|_)")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")


def tensor_mismatch(skeleton: Any, stored: StoredTensors) -> str | None:
    """Return the reason why the stored tensors do not fit `skeleton`, a model on the meta device."""
    if quantised.is_mxfp4(skeleton.config):
        stored = _widen_mxfp4(stored)
    if reason := _quantised_types(skeleton, stored):
        return reason
    report = _dry_load(skeleton, stored)
    if None not in stored.values():
        if report.mismatched_keys:
            name, found, needed = min(report.mismatched_keys)
            return f"its tensor {name} has the shape {list(found)}, but config.json needs {list(needed)}."
        if report.conversion_errors:
            return f"the tensors that make up {min(report.conversion_errors)} are incomplete, or differ in shape."
    # Without shapes a conversion can fail, and its results then seem to be missing.
    missing = set() if report.conversion_errors else report.missing_keys
    return missing_or_unused(skeleton, missing, report.unexpected_keys)


def missing_or_unused(model: Any, missing: Collection[str], unexpected: Collection[str]) -> str | None:
    """Return the reason to refuse a model for which transformers reported these tensors."""
    reasons = []
    if missing:
        reasons.append(f"it lacks {len(missing)} of its weights, such as {min(missing)}.")
    if unused := [name for name in unexpected if not _is_unneeded(name, model.config)]:
        reasons.append(
            f"the model that config.json describes would ignore {len(unused)} of its tensors, such as {min(unused)}. "
            "Correct config.json, or remove them if they are not needed."
        )
    return " Also, ".join(reasons) or None


def broken_tie(model: Any) -> str | None:
    """Return the reason to refuse a model that stores different values for weights that it declares to be one."""
    for copy, original in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if model.get_parameter_or_buffer(copy) is not model.get_parameter_or_buffer(original):
            return (
                f"config.json ties {copy} to {original}, but they are stored with different values. "
                f"Set tie_word_embeddings to false to use both, or remove {copy}."
            )
    return None


def _is_unneeded(name: str, config: Any) -> bool:
    """Whether a tensor has no bearing on the language model's logits."""
    if STALE_BUFFER.search(name) or OTHER_PART.match(name):
        return True
    # Layers for multi-token prediction may be numbered on from the model's own.
    config = config.get_text_config()
    mtp_layers = max(getattr(config, field, None) or 0 for field in MTP_LAYER_COUNTS)
    layer = LAYER_NUMBER.search(name)
    return layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < mtp_layers


def _quantised_types(skeleton: Any, stored: StoredTensors) -> str | None:
    """Return the reason to refuse a weight that is not stored as a float. transformers would drop its scale."""
    is_float = {_leaf(name): tensor.is_floating_point() for name, tensor in skeleton.state_dict().items()}
    for name, header in sorted(stored.items()):
        if header is None or header.dtype in FLOAT_TYPES or _is_unneeded(name, skeleton.config):
            continue
        # Under a name that the model does not have, such as qweight, only a matrix is taken for a weight.
        if is_float.get(_leaf(name), len(header.shape) > 1):
            return f"its weights are quantised: {name} is stored as {header.dtype}. {quantised.REMEDY}"
    return None


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _widen_mxfp4(stored: StoredTensors) -> StoredTensors:
    """Replace each pair of blocks and scales by the weight that transformers makes of it."""
    widened = dict(stored)
    for name, blocks in stored.items():
        weight = name.removesuffix("_blocks")
        if weight == name or f"{weight}_scales" not in stored or (blocks and len(blocks.shape) != 4):
            continue
        del widened[name], widened[f"{weight}_scales"]
        if blocks is None:
            widened[weight] = None
        else:
            experts, outputs, groups, _ = blocks.shape
            widened[weight] = Header((experts, groups * MXFP4_BLOCK, outputs), "F32")
    return widened


def _dry_load(skeleton: Any, stored: StoredTensors) -> Any:
    """Run transformers' own renaming, merging and tying on tensors without data, and return its report."""
    tensors = {name: torch.empty(header.shape if header else 0, device="meta") for name, header in stored.items()}
    conversions: Any = get_model_conversion_mapping(skeleton)
    settings = LoadStateDictConfig(device_map={"": "meta"}, dtype=torch.float32, weight_mapping=conversions)
    with quiet():
        report, _ = convert_and_load_state_dict_in_model(skeleton, tensors, settings)
        skeleton.tie_weights(missing_keys=report.missing_keys)
    # Each architecture lists what its published checkpoints may have or lack.
    skeleton._adjust_missing_and_unexpected_keys(report)
    return report
