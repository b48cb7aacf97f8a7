"""A LoRA adapter as peft saves it, and its base's tensors with it merged."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from kvplug_export.hf.checkpoint.adapter_settings import ADAPTER_CONFIG, REMEDY, AdapterSettings
from kvplug_export.hf.checkpoint.checks import FLOAT_TYPES, is_unneeded, type_name
from kvplug_export.hf.checkpoint.lazy import LazyTensor, RefusalError, Tensors
from kvplug_export.hf.checkpoint.lora import MergedWeight, Update
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.hf.checkpoint.stored import WeightFiles
from kvplug_export.hf.files import CheckpointListing

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# peft's, MLX's, and the names that other trainers give theirs.
ANY_ADAPTER_FILE = re.compile(r"adapter_model\b.*|(.*[-_.])?(lora|adapters?)([-_.].*)?\.(safetensors|npz)", re.I)
ANY_ADAPTER_TENSOR = re.compile(r"\.lora_(embedding_)?[ab]\b", re.IGNORECASE)
PREFIX = "base_model.model."
FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


class Adapter:
    """Its files are small beside its base's, and are downloaded at once."""

    def __init__(self, files: CheckpointListing) -> None:
        self.settings = AdapterSettings(files.read_json(ADAPTER_CONFIG))
        self._factors: dict[str, Tensors] = defaultdict(dict)  # by module, then by A, B and magnitude_vector
        self._copies: Tensors = {}  # of modules that were trained whole
        self._replacements: Tensors = {}  # of the base's own: biases, and embeddings with more tokens
        self._ties: dict[str, str] = {}
        tensors = WeightFiles(files, ADAPTER_FILES).download()
        if not tensors:
            raise RefusalError("its adapter has no tensors. Save it again.")
        for name, tensor in tensors.items():
            if tensor.dtype not in FLOAT_TYPES:
                raise RefusalError(f"its adapter's {name} is stored as {type_name(tensor.dtype)}. {REMEDY}")
            self._add(name.removeprefix(PREFIX), tensor)

    def adapt_config(self, config: Any, skeleton: Any) -> bool:
        """Untie an embedding and LM head that no longer agree, and count added tokens. Return whether either was so."""
        names = ModelNames(skeleton)
        self._ties = names.ties()
        changed = {names.own(name) for name in (*self._copies, *(f"{module}.weight" for module in self._factors))}
        unties = not changed.isdisjoint([*self._ties, *self._ties.values()])
        if unties:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        tables = {skeleton.get_input_embeddings(), skeleton.get_output_embeddings()} - {None}
        tokens = len(skeleton.get_input_embeddings().weight)
        for name, tensor in (self._replacements | self._copies).items():
            if names.module(name) in tables and len(tensor.shape) == 2 and tensor.shape[0] != tokens:
                config.get_text_config().vocab_size = tensor.shape[0]
                return True
        return unties

    def merge(self, base: Tensors, names: ModelNames, config: Any) -> Tensors:
        """Return the tensors of the adapted model."""
        stored_names = {names.own(name): name for name in base}
        tensors = {own: base[name] for own, name in stored_names.items()}
        replacements = self._by_own_name(self._replacements, tensors, names, config)
        tensors |= replacements
        for pair in self._ties.items():
            # While the adapter was trained, the two were one tensor.
            for name, other in (pair, pair[::-1]):
                if other in tensors and (name not in tensors or (other in replacements and name not in replacements)):
                    tensors[name] = tensors[other]
        tensors |= self._by_own_name(self._copies, tensors, names, config)
        weights = {f"{module}.weight": module for module in self._factors}
        for own, module in self._by_own_name(weights, tensors, names, config).items():
            if own not in tensors:
                raise RefusalError(f"it lacks the weight {own}, which its adapter changes.")
            inputs_first = isinstance(names.module(own), Conv1D | torch.nn.Embedding)
            shape = tensors[own].shape[::-1] if inputs_first else tensors[own].shape
            tensors[own] = MergedWeight(tensors[own], self._update(module, shape), inputs_first)
        still_tied = {name for pair in names.ties().items() for name in pair}
        return {
            stored_names.get(own, own): tensor
            for own, tensor in tensors.items()
            if own in stored_names or own not in still_tied
        }

    def _add(self, name: str, tensor: LazyTensor) -> None:
        if factor := FACTOR.fullmatch(name):
            self._factors[factor[1]][factor[2]] = tensor
            return
        wrappers = WRAPPER.findall(name)
        name = WRAPPER.sub("", name)
        is_copy = "modules_to_save" in wrappers if wrappers else self.settings.trains_a_copy(name.rpartition(".")[0])
        (self._copies if is_copy else self._replacements)[name] = tensor

    def _by_own_name(self, entries: dict[str, Any], base: Tensors, names: ModelNames, config: Any) -> dict[str, Any]:
        """Key the adapter's entries by the model's names. One that the base has no tensor for is refused."""
        needed = {name: entry for name, entry in entries.items() if names.has(name) or not is_unneeded(name, config)}
        for name in needed:
            if names.own(name) not in base and not names.has(name):
                raise RefusalError(f"its adapter is for {name}, which the base's checkpoint does not have. {REMEDY}")
        return {names.own(name): entry for name, entry in needed.items()}

    def _update(self, module: str, shape: tuple[int, ...]) -> Update:
        """Return the update of a weight that is `[outputs, inputs]`."""
        factors = self._factors[module]
        rank = int(self.settings.rank(module))
        needed = {"A": (rank, *shape[1:]), "B": (*shape[:1], rank)}
        if self.settings.uses_dora:
            needed["magnitude_vector"] = shape[:1]
        for part in sorted(needed.keys() | factors.keys()):
            name = f"{module}.lora_{part}"
            if part not in factors:
                raise RefusalError(f"its adapter lacks {name}. Download or copy it again.")
            if part not in needed:
                raise RefusalError(f"its adapter has {name}, but use_dora is not set in {ADAPTER_CONFIG}.")
            if factors[part].shape != needed[part] or len(shape) != 2 or rank < 1:
                raise RefusalError(
                    f"its adapter's {name} has the shape {list(factors[part].shape)}, but the base model and the rank "
                    f"in {ADAPTER_CONFIG} need {list(needed[part])}."
                )
        return Update(factors["A"], factors["B"], self.settings.scaling(module), factors.get("magnitude_vector"))


def find_adapter(files: CheckpointListing) -> Adapter | None:
    """Return the checkpoint's adapter, if it has one. The files of any that is not peft's are refused."""
    files.refresh(ADAPTER_CONFIG)
    is_peft = files.has(ADAPTER_CONFIG)
    others = [file for file in files.names() if ANY_ADAPTER_FILE.fullmatch(file)]
    if found := ", ".join(file for file in others if not (is_peft and file in ADAPTER_FILES)):
        reason = f"it has an adapter ({found}), and only peft's adapter_model with its {ADAPTER_CONFIG} is merged."
        remedy = "Merge it with the tool that trained it."
        if files.has("config.json"):
            remedy += " To export the model without it, move those files away."
        raise RefusalError(f"{reason} {remedy}")
    return Adapter(files) if is_peft else None


def refuse_adapter_tensors(names: Iterable[str]) -> None:
    if found := next(filter(ANY_ADAPTER_TENSOR.search, names), None):
        raise RefusalError(f"it has a LoRA adapter among its weights ({found}). {REMEDY}")
