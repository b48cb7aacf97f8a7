"""Checking that a checkpoint's tensors are those of the model that its configuration describes."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from kvplug_export.hf.checkpoint.lazy import LazyTensor, RefusalError, Tensors
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.hf.quiet import quiet

FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Tables and masks that older code saved, and that follow from the configuration.
STALE_BUFFER = re.compile(
    r"(inv_freq|\bposition_ids|\b(cos|sin)_cached|\bmasked_bias|\bcausal_mask|\b(attn|attention)\.bias)$"
)
# Towers for other inputs than text, and multi-token prediction. The name must come before any layer's number.
OTHER_PART = re.compile(r"\D*(\b|_)(vision|visual|image|audio|speech|multi_modal|mm_projector|vqmodel|mtp)(\b|_)")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\.")
MTP_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")


def check_tensors(skeleton: Any, tensors: Tensors) -> None:
    """Refuse tensors whose names, types or shapes do not fit `skeleton`, a model on the meta device."""
    _check_types(skeleton, tensors)
    report = _dry_load(skeleton, {name: tensor.shape for name, tensor in tensors.items()})
    if report.mismatched_keys:
        name, found, needed = min(report.mismatched_keys)
        raise RefusalError(f"its tensor {name} has the shape {list(found)}, but config.json needs {list(needed)}.")
    if report.conversion_errors:
        name = min(report.conversion_errors)
        raise RefusalError(f"the tensors that make up {name} are incomplete, or differ in shape.")
    _check_complete(skeleton.config, report.missing_keys, report.unexpected_keys)


def check_names(skeleton: Any, names: list[str]) -> None:
    """Refuse what the names of the tensors alone show."""
    report = _dry_load(skeleton, dict.fromkeys(names, (0,)))
    # Without shapes a conversion can fail, and its results then seem to be missing.
    _check_complete(skeleton.config, [] if report.conversion_errors else report.missing_keys, report.unexpected_keys)


def check_ties(names: ModelNames, tensors: Tensors) -> None:
    """Refuse different values for weights that the model declares to be one."""
    stored = {names.own(name): tensor for name, tensor in tensors.items()}
    for copy, original in names.ties().items():
        if copy in stored and original in stored and not _are_equal(stored[copy], stored[original]):
            raise RefusalError(
                f"config.json ties {copy} to {original}, but they are stored with different values. "
                f"Set tie_word_embeddings to false to use both, or remove {copy}."
            )


def is_unneeded(name: str, config: Any) -> bool:
    """Whether a tensor has no bearing on the language model's logits."""
    if STALE_BUFFER.search(name) or OTHER_PART.match(name):
        return True
    # Layers for multi-token prediction may be numbered on from the model's own.
    config = config.get_text_config()
    mtp_layers = max(getattr(config, field, None) or 0 for field in MTP_LAYER_COUNTS)
    layer = LAYER_NUMBER.search(name)
    return layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < mtp_layers


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_complete(config: Any, missing: Collection[str], unexpected: Collection[str]) -> None:
    reasons = []
    if missing:
        reasons.append(f"it lacks {len(missing)} of its weights, such as {min(missing)}.")
    if unused := [name for name in unexpected if not is_unneeded(name, config)]:
        reasons.append(
            f"the model that config.json describes would ignore {len(unused)} of its tensors, such as {min(unused)}. "
            "Correct config.json, or remove them if they are not needed."
        )
    if reasons:
        raise RefusalError(" Also, ".join(reasons))


def _check_types(skeleton: Any, tensors: Tensors) -> None:
    """Refuse a weight that is not stored as a float, and that no declared scheme accounts for."""
    is_float = {_leaf(name): tensor.is_floating_point() for name, tensor in skeleton.state_dict().items()}
    for name, tensor in sorted(tensors.items()):
        if tensor.dtype in FLOAT_TYPES or is_unneeded(name, skeleton.config):
            continue
        # Under a name that the model does not have, such as qweight, only a matrix is taken for a weight.
        if is_float.get(_leaf(name), len(tensor.shape) > 1):
            raise RefusalError(
                f"its weights are quantised: {name} is stored as {type_name(tensor.dtype)}. "
                "No quantisation settings say how to read it. Restore them, or export the unquantised model."
            )


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return all(torch.equal(first.read(rows).float(), second.read(rows).float()) for rows in first.row_ranges())


def _dry_load(skeleton: Any, shapes: dict[str, tuple[int, ...]]) -> Any:
    """Run transformers' own renaming, merging and tying on tensors without data, and return its report."""
    skeleton = deepcopy(skeleton)
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    conversions: Any = get_model_conversion_mapping(skeleton)
    settings = LoadStateDictConfig(device_map={"": "meta"}, dtype=torch.float32, weight_mapping=conversions)
    with quiet():
        report, _ = convert_and_load_state_dict_in_model(skeleton, tensors, settings)
        skeleton.tie_weights(missing_keys=report.missing_keys)
    # Each architecture lists what its published checkpoints may have or lack.
    skeleton._adjust_missing_and_unexpected_keys(report)
    return report
