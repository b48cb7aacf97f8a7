"""Opening a checkpoint: its files, its quantisation scheme and its adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kvplug.errors import KvplugError
from kvplug_export.hf.adapters import refuse_adapter_files
from kvplug_export.hf.checkpoint.checks import check_names, check_tensors, check_ties
from kvplug_export.hf.checkpoint.lazy import RefusalError, Tensors
from kvplug_export.hf.checkpoint.names import ModelNames
from kvplug_export.hf.checkpoint.stored import MODEL_FILES, WeightFiles
from kvplug_export.hf.files import CheckpointListing
from kvplug_export.hf.quantised import declared_quantisation


class Checkpoint:
    """A folder or a hub id. Call its methods in their order here: each raises KvplugError for what it can refuse."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.base = name  # has the configuration and any code
        self._files = CheckpointListing(name)
        refuse_adapter_files(self._files)

    def take_quantisation(self, config: Any) -> None:
        """Read the quantisation scheme, and remove it from the base's `config`."""
        named = getattr(config, "transformers_weights", None)
        self._weights = WeightFiles(self._files, (named,) if named else MODEL_FILES)
        with self._refusing():
            if reason := declared_quantisation(config, self._files):
                raise RefusalError(reason)

    def adapt_config(self, config: Any, skeleton: Any) -> bool:
        """Change `config` as the adapter needs, and return whether `skeleton` must be built again for that."""
        return False

    def preview(self, skeleton: Any) -> Tensors | None:
        """Check what can be seen with no download of weights. Return the tensors, if their headers can be had."""
        with self._refusing():
            if (stored := self._weights.tensors()) is not None:
                check_tensors(skeleton, stored)
            elif names := self._weights.names():
                check_names(skeleton, names)
        return stored

    def load(self, skeleton: Any) -> Tensors:
        """Download and check the weights. Return them by the names that a plain checkpoint would give them."""
        with self._refusing():
            tensors = self._weights.download()
            check_tensors(skeleton, tensors)
            check_ties(ModelNames(skeleton), tensors)
        return tensors

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RefusalError as reason:
            raise KvplugError(f"{self.name} cannot be exported: {reason}") from reason.__cause__
