"""Runners that update caches in place, as a server would."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
from polygraphy import util
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from kvplug.dtypes import Array
from kvplug.folder import MODEL
from kvplug.ort.binding import numpy_type, run_in_place
from kvplug.ort.session import create_session, plain_errors, quiet_options, stock_session
from kvplug_cli.polygraphy.interop import exchange_type, reported
from kvplug_export.lowering.graph import lower_model
from kvplug_export.onnx_files import load_model, model_file, save_in_folder, weight_files

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

ModelSource = str | os.PathLike[str] | bytes | Callable[[], Any]


class _BindingRunner(BaseRunner):
    prefix: str

    def __init__(self, model: ModelSource, name: str | None = None) -> None:
        """`model` is a model folder, an ONNX file, a serialised model, or a Polygraphy loader of one."""
        super().__init__(name=name, prefix=self.prefix)
        self._model = model

    def _open(self, model: Path | bytes) -> InferenceSession:
        raise NotImplementedError

    @reported
    def activate_impl(self) -> None:
        model, _ = util.invoke_if_callable(self._model)
        self._session = self._open(model if isinstance(model, bytes) else model_file(Path(model)))

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for tensor in self._session.get_inputs():
            metadata.add(tensor.name, dtype=exchange_type(numpy_type(tensor.type)), shape=tensor.shape)
        return metadata

    @reported
    def infer_impl(self, feed_dict: Mapping[str, Any]) -> dict[str, Array]:
        # Copies, because the next runner gets the same feed, and must find the caches unwritten.
        inputs = {
            tensor.name: np.array(util.array.to_numpy(feed_dict[tensor.name]), numpy_type(tensor.type), order="C")
            for tensor in self._session.get_inputs()
        }
        start = time.perf_counter()
        with plain_errors(f"{self.name} failed"):
            outputs = run_in_place(self._session, inputs)
        self.inference_time = time.perf_counter() - start
        return {name: array.astype(exchange_type(array.dtype), copy=False) for name, array in outputs.items()}

    def deactivate_impl(self) -> None:
        del self._session


class KvplugOrtRunner(_BindingRunner):
    """Runs the model on ONNX Runtime with kvplug's kernels."""

    prefix = "kvplug-ort-runner"

    def _open(self, model: Path | bytes) -> InferenceSession:
        return create_session(model, quiet_options())


class KvplugLoweredRunner(_BindingRunner):
    """Lowers the model to standard ops, and runs it on an ONNX Runtime session that has none of kvplug's."""

    prefix = "kvplug-lowered-runner"

    def _open(self, model: Path | bytes) -> InferenceSession:
        lowered = ir.from_proto(onnx.load_from_string(model)) if isinstance(model, bytes) else load_model(model)
        weight_files(lowered)
        lower_model(lowered)
        with tempfile.TemporaryDirectory(prefix="kvplug-") as folder:
            save_in_folder(lowered, Path(folder))
            return stock_session(Path(folder, MODEL), quiet_options())
