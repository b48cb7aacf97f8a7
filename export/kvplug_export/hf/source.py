"""The transformers model that is being exported."""

import os
from typing import Any

import transformers

from kvplug.errors import KvplugError
from kvplug_export.hf.adapters import refuse_adapter_files, refuse_adapter_tensors, refuse_loaded_adapters
from kvplug_export.hf.architecture import config_obstacles, layer_configs, not_a_decoder
from kvplug_export.hf.discovery import discovery_obstacle
from kvplug_export.hf.files import CheckpointListing
from kvplug_export.hf.loading import build_skeleton, copy_model, load_architecture, load_config, read_model, summary
from kvplug_export.hf.quantised import declared_quantisation, is_mxfp4
from kvplug_export.hf.sizes import oversized_weights
from kvplug_export.hf.tensors import broken_tie, missing_or_unused, tensor_mismatch
from kvplug_export.hf.tokenizer import read_text_files
from kvplug_export.hf.weight_files import StoredTensors, stored_tensors


class Source:
    """A checkpoint or a loaded model, with all the checks of whether it can be exported."""

    def __init__(self, model: Any, tokenizer: Any = None, trusted: bool = False) -> None:
        """Refuse all that can be seen before any weights are downloaded."""
        self._trusted = trusted
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            self._loaded = None
            self._open_checkpoint()
        else:
            refuse_loaded_adapters(model)
            if not isinstance(model, transformers.PreTrainedModel):
                raise KvplugError(
                    f"The model is a {type(model).__name__}, but must be an id, a folder or a PreTrainedModel."
                )
            self.name = model.name_or_path or type(model).__name__
            self._loaded = model
            self._set_config(model.config, type(model) if model.can_generate() else None, files=None)
            self._refuse(*config_obstacles(self.config))
            self._check_context()
        self.text = read_text_files(self.name, self._loaded, tokenizer, trusted)

    def load_weights(self) -> None:
        """Load the model in float32, and refuse what only its weights show."""
        if self._loaded is not None:
            self.model = copy_model(self._loaded, "float32")
            return
        try:
            self.model, report = read_model(self.name, "float32", is_mxfp4(self._whole), self._trusted)
        except KvplugError:
            self._check_tensors()  # the downloaded files may give a plainer reason
            raise
        self._check_tensors()
        self._refuse(missing_or_unused(self.model, report["missing_keys"], report["unexpected_keys"]))
        self._refuse(broken_tie(self.model))

    def in_type(self, dtype: str) -> Any:
        if self._loaded is not None:
            return copy_model(self._loaded, dtype)
        model, _ = read_model(self.name, dtype, is_mxfp4(self._whole), self._trusted)
        return model

    def refusal(self, reason: str) -> KvplugError:
        return KvplugError(f"{self.name} (model type {self.config.model_type}) cannot be exported: {reason}")

    @property
    def max_context(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def window(self) -> int:
        """The longest reach of any local attention that takes effect within the context."""
        reaches = [getattr(layer, "sliding_window", None) or 0 for layer in layer_configs(self.config)]
        return max((reach for reach in reaches if reach < self.max_context), default=0)

    def _open_checkpoint(self) -> None:
        self._files = CheckpointListing(self.name)
        refuse_adapter_files(self._files)
        whole = load_config(self.name, self._trusted)
        self._set_config(whole, load_architecture(self.name, whole, self._trusted), self._files)
        reasons = config_obstacles(self.config)
        try:
            self._skeleton = build_skeleton(whole, self._trusted)
        except Exception as error:  # the model's own code runs here, and can raise anything
            self._refuse(*reasons)
            raise self.refusal(f"transformers cannot build it from its configuration: {summary(error)}") from error
        self._refuse(*reasons, discovery_obstacle(self._skeleton, is_explained=bool(reasons)))
        self._check_context()
        self._refuse(oversized_weights(whole, self._skeleton))
        self._checked: StoredTensors | None = None
        self._check_tensors()

    def _set_config(self, whole: Any, architecture: Any, files: CheckpointListing | None) -> None:
        self._whole = self.config = whole
        self._refuse(not_a_decoder(whole, architecture))
        self._refuse(declared_quantisation(whole, files))
        if not isinstance(whole.get_text_config(), transformers.PreTrainedConfig):
            raise self.refusal("its configuration has a text_config, which a model of this type does not read.")
        # Of a model that also takes images, the language model is exported.
        self.config = whole.get_text_config()

    def _check_context(self) -> None:
        if not getattr(self.config, "max_position_embeddings", None):
            raise self.refusal("its configuration gives no context length.")

    def _check_tensors(self) -> None:
        """Check as much of the weight files as can be seen now, which is more once they are downloaded."""
        stored = stored_tensors(self._files, self._whole)
        if stored is None or stored == self._checked:
            return
        refuse_adapter_tensors(self.name, stored)
        self._refuse(tensor_mismatch(self._skeleton, stored))
        self._checked = stored

    def _refuse(self, *reasons: str | None) -> None:
        """Raise a refusal with those of the reasons that are not None, if there are any."""
        if any(reasons):
            raise self.refusal(" Also, ".join(filter(None, reasons)))
