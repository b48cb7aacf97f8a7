"""The transformers model that is being exported."""

import os
from collections.abc import Sequence
from typing import Any

import transformers

from kvplug.errors import KvplugError
from kvplug.model.spec import PoolSpec
from kvplug_export.hf.architecture import config_obstacles, context_length, layer_configs, not_a_decoder
from kvplug_export.hf.checkpoint import Checkpoint, LazyTensor, plain_model
from kvplug_export.hf.discovery import discover_without_weights
from kvplug_export.hf.loading import (
    build_skeleton,
    copy_model,
    load_architecture,
    load_config,
    loaded_tensors,
    read_model,
    summary,
)
from kvplug_export.hf.tokenizer import read_text_files


class Source:
    """A checkpoint or a loaded model, with all the checks of whether it can be exported."""

    skeleton: Any  # a model with the right shapes
    tensors: dict[str, LazyTensor] | None  # None if not even their shapes can be had before the download
    pools: Sequence[PoolSpec] = ()  # its recurrent states, if they can be found without weights

    def __init__(self, model: Any, tokenizer: Any = None, trusted: bool = False) -> None:
        """Refuse all that can be seen before any weights are downloaded."""
        self._trusted = trusted
        self._checkpoint: Checkpoint | None = None
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model)
            self._checkpoint = Checkpoint(self.name)
            self._open_checkpoint(self._checkpoint)
            self.text = read_text_files(self._checkpoint.base, None, tokenizer, trusted, self._checkpoint.adapter)
        else:
            self._open_loaded(plain_model(model))
            self.text = read_text_files(self.name, self.skeleton, tokenizer, trusted)

    def load_weights(self) -> None:
        """Download and check the weights, and make `model`, which computes in float32 and reads them as it runs."""
        if self._checkpoint is not None:
            self.tensors = self._checkpoint.load(self.skeleton)
        self.model = self.in_type("float32")

    def in_type(self, dtype: str) -> Any:
        assert self.tensors is not None
        if self._checkpoint is None:
            return copy_model(self.skeleton, self.tensors, dtype)
        return read_model(self.name, self.skeleton, self.tensors, dtype)

    @property
    def download_bytes(self) -> int:
        return 0 if self._checkpoint is None else self._checkpoint.download_bytes()

    def refusal(self, reason: str) -> KvplugError:
        return KvplugError(f"{self.name} (model type {self.config.model_type}) cannot be exported: {reason}")

    @property
    def max_context(self) -> int:
        return context_length(self.config)

    @property
    def window(self) -> int:
        """The longest reach of any local attention that takes effect within the context."""
        reaches = [getattr(layer, "sliding_window", None) or 0 for layer in layer_configs(self.config)]
        return max((reach for reach in reaches if reach < self.max_context), default=0)

    def _open_loaded(self, model: Any) -> None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise KvplugError(
                f"The model is a {type(model).__name__}, but must be an id, a folder or a PreTrainedModel."
            )
        self.name = model.name_or_path or type(model).__name__
        self._set_config(model.config, type(model) if model.can_generate() else None)
        self._refuse(*config_obstacles(self.config))
        self._check_context()
        self.skeleton = model
        self.tensors = loaded_tensors(model)

    def _open_checkpoint(self, checkpoint: Checkpoint) -> None:
        whole = load_config(checkpoint.base, self._trusted)
        self._set_config(whole, load_architecture(checkpoint.base, whole, self._trusted))
        checkpoint.take_quantisation(whole)
        reasons = config_obstacles(self.config)
        self._build_skeleton(whole, reasons)
        self._discover(reasons)
        self._check_context()
        if checkpoint.adapt_config(whole, self.skeleton):
            self._build_skeleton(whole, reasons)
        self.tensors = checkpoint.preview(self.skeleton)

    def _discover(self, reasons: list[str]) -> None:
        try:
            found = discover_without_weights(self.skeleton, is_explained=bool(reasons))
        except KvplugError as error:
            self._refuse(*reasons, str(error))
        else:
            self._refuse(*reasons)
            self.pools = [] if found is None else found.pools

    def _build_skeleton(self, whole: Any, reasons: list[str]) -> None:
        try:
            self.skeleton = build_skeleton(whole, self._trusted)
        except Exception as error:  # the model's own code runs here, and can raise anything
            self._refuse(*reasons)
            raise self.refusal(f"transformers cannot build it from its configuration: {summary(error)}") from error

    def _set_config(self, whole: Any, architecture: Any) -> None:
        self.config = whole
        self._refuse(not_a_decoder(whole, architecture))
        if not isinstance(whole.get_text_config(), transformers.PreTrainedConfig):
            raise self.refusal("its configuration has a text_config, which a model of this type does not read.")
        # Of a model that also takes images, the language model is exported.
        self.config = whole.get_text_config()

    def _check_context(self) -> None:
        if not self.max_context:
            raise self.refusal("its configuration gives no context length.")

    def _refuse(self, *reasons: str | None) -> None:
        """Raise a refusal with those of the reasons that are not None, if there are any."""
        if any(reasons):
            raise self.refusal(" Also, ".join(filter(None, reasons)))
