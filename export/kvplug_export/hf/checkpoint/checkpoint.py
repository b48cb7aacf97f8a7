"""Opening a checkpoint: its files, its quantisation scheme and its adapter."""

import warnings
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug_export.hf.checkpoint.adapter import Adapter, find_adapter, refuse_adapter_tensors
from kvplug_export.hf.checkpoint.adapter_settings import ADAPTER_CONFIG
from kvplug_export.hf.checkpoint.checks import check_names, check_tensors, check_ties
from kvplug_export.hf.checkpoint.declarations import take_scheme
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors, refusing
from kvplug_export.hf.checkpoint.lora import MergedWeight
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.hf.checkpoint.quantised import check_numbers, unpack_weights
from kvplug_export.hf.checkpoint.stored import MODEL_FILES, WeightFiles
from kvplug_export.hf.files import CheckpointListing


class Checkpoint:
    """A folder or a hub id. Call its methods in their order here: each raises KvplugError for what it can refuse."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files = CheckpointListing(name)
        with refusing(name):
            self._adapter = find_adapter(self._files)
            if self._adapter is not None:
                self._files = _base_files(self._adapter, self._files)
        self.base = self._files.name  # has the configuration and any code
        self.adapter = None if self.base == name else name  # if it is apart from its base
        self._subject = name if self.adapter is None else f"{name}, an adapter for {self.base},"

    def take_quantisation(self, config: Any) -> None:
        """Read the quantisation scheme, and remove it from the base's `config`."""
        named = getattr(config, "transformers_weights", None)
        self._weights = WeightFiles(self._files, (named,) if named else MODEL_FILES)
        with refusing(self._subject):
            try:
                self._scheme = take_scheme(config, self._files)
            except RefusalError as reason:
                if self.adapter is None:
                    raise
                # QLoRA trains on a bitsandbytes copy of a model, and some trainers name that copy as the base.
                remedy = f"To merge the adapter into it, set base_model_name_or_path in {ADAPTER_CONFIG} to that model."
                raise RefusalError(f"{reason} {remedy}") from reason.__cause__

    def adapt_config(self, config: Any, skeleton: Any) -> bool:
        """Change `config` as the adapter needs, and return whether `skeleton` must be built again for that."""
        return self._adapter is not None and self._adapter.adapt_config(config, skeleton)

    def preview(self, skeleton: Any) -> Tensors | None:
        """Check what can be seen with no download of weights. Return the tensors, if their headers can be had."""
        with refusing(self._subject):
            if (stored := self._weights.tensors()) is not None:
                return self._plain_tensors(stored, skeleton, is_downloaded=False)
            names = self._weights.names()
            refuse_adapter_tensors(names)
            if names and self._scheme is None and self._adapter is None:
                check_names(skeleton, names)
        return None

    def download_bytes(self) -> int:
        """Return the size of the files that `load` will download."""
        return self._weights.download_bytes()

    def load(self, skeleton: Any) -> Tensors:
        """Download and check the weights. Return them by the names that a plain checkpoint would give them."""
        with refusing(self._subject):
            tensors = self._plain_tensors(self._weights.download(), skeleton, is_downloaded=True)
            check_ties(ModelNames(skeleton), tensors)
        if widened := sum(isinstance(tensor, MergedWeight) and bool(tensor.base.layout) for tensor in tensors.values()):
            warnings.warn(
                f"The adapter changes {widened} quantised matrices, which are therefore no longer quantised. "
                "Pass --weights to quantise them again.",
                stacklevel=1,
            )
        return tensors

    def _plain_tensors(self, tensors: Tensors, skeleton: Any, is_downloaded: bool) -> Tensors:
        refuse_adapter_tensors(tensors)
        names = ModelNames(skeleton)
        if self._scheme is not None:
            tensors, spare_biases = unpack_weights(tensors, self._scheme, names, skeleton.config)
            if is_downloaded:
                check_numbers(tensors, spare_biases)
        if self._adapter is not None:
            tensors = self._adapter.merge(tensors, names, skeleton.config)
        check_tensors(skeleton, tensors)
        return tensors


def _base_files(adapter: Adapter, beside: CheckpointListing) -> CheckpointListing:
    """Return the files of the weights beside an adapter, or else of the base that it names."""
    if beside.has("config.json") and any(map(beside.has, MODEL_FILES)):
        warnings.warn(
            f"The adapter in {beside.name} is merged into the weights beside it. "
            "If they already include it, move its files away.",
            stacklevel=1,
        )
        return beside
    base = adapter.settings.base
    remedy = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder or Hugging Face id."
    if not base or not isinstance(base, str):
        raise RefusalError(f"its adapter names no base model. {remedy}")
    if adapter.settings.revision not in (None, "main") and not Path(base).is_dir():
        raise RefusalError(f"its adapter is for revision {adapter.settings.revision} of {base}. Download it. {remedy}")
    files = CheckpointListing(base)
    if not files.has("config.json"):
        try:
            files.download("config.json")
        except KvplugError as error:
            raise RefusalError(f"its adapter is for {base}, where no model was found. {remedy}") from error
    if find_adapter(files) is not None:
        raise RefusalError(f"its adapter is for {base}, which has an adapter too. Merge that one first.")
    return files
