"""Runners that update caches in place, as a server would."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from polygraphy import util
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from kvplug.dtypes import BFLOAT16, Array
from kvplug.files import temporary_folder
from kvplug.model.folder import MODEL
from kvplug.ort.binding import numpy_type, run_in_place
from kvplug.ort.cuda_session import create_cuda_session, gpu_runtime, run_on_device
from kvplug.ort.session import create_cpu_session, quiet_options, stock_session, translate_errors
from kvplug_cli.polygraphy.interop import exchange_type, reported
from kvplug_export.io.external_data import locate_weights
from kvplug_export.io.onnx_files import load_model, model_file, save_in_folder
from kvplug_export.lowering.graph import lower_model
from kvplug_export.precision.baseline import precision_of, to_plain_run
from kvplug_export.verify.model_inputs import ModelInputs

ModelSource = str | os.PathLike[str] | bytes | Callable[[], Any]
Arrays = dict[str, Array]
Run = Callable[[Arrays], Arrays]


class InPlaceRunner(BaseRunner):
    """A Polygraphy runner that gives the model its own copy of each cache, to write in place."""

    prefix: str

    def __init__(self, model: ModelSource, name: str | None = None) -> None:
        """Take a model folder, an ONNX file, a serialised model, or a Polygraphy loader of one."""
        super().__init__(name=name, prefix=self.prefix)
        self._model = model

    def _open(self, model: Path | bytes) -> Run:
        raise NotImplementedError

    def _prepare(self, inputs: Arrays) -> None:
        """Do any work that is not part of the inference time."""

    @reported()
    def activate_impl(self) -> None:
        model, _ = util.invoke_if_callable(self._model)
        model = model if isinstance(model, bytes) else model_file(Path(model))
        self._inputs = ModelInputs(_loaded(model).graph)
        self._run = self._open(model)

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, shape in self._inputs.shapes.items():
            metadata.add(name, dtype=exchange_type(self._inputs.types[name]), shape=shape)
        return metadata

    @reported()
    def infer_impl(self, feed_dict: Mapping[str, Any]) -> Arrays:
        # Copies, because the next runner gets the same feed, and must find the caches unwritten.
        inputs = {
            name: np.array(util.array.to_numpy(feed_dict[name]), dtype, order="C")
            for name, dtype in self._inputs.types.items()
        }
        self._prepare(inputs)
        start = time.perf_counter()
        with translate_errors(f"{self.name} failed"):
            outputs = self._run(inputs)
        self.inference_time = time.perf_counter() - start
        return {name: array.astype(exchange_type(array.dtype), copy=False) for name, array in outputs.items()}

    def deactivate_impl(self) -> None:
        del self._run


class KvplugOrtRunner(InPlaceRunner):
    """Runs the model on ONNX Runtime with kvplug's CPU kernels."""

    prefix = "kvplug-ort-runner"

    def _open(self, model: Path | bytes) -> Run:
        return partial(run_in_place, create_cpu_session(model, quiet_options()))


class KvplugCudaRunner(InPlaceRunner):
    """Runs the model on ONNX Runtime's CUDA provider with kvplug's CUDA kernels."""

    prefix = "kvplug-cuda-runner"

    def _open(self, model: Path | bytes) -> Run:
        gpu_runtime()
        return partial(run_on_device, create_cuda_session(model, quiet_options()))


class KvplugLoweredRunner(InPlaceRunner):
    """Lowers the model to standard ops, and runs it on an ONNX Runtime session that has none of kvplug's."""

    prefix = "kvplug-lowered-runner"

    def _lower(self, model: ir.Model) -> None:
        # The CPU provider cannot compute in bfloat16, but it can round to it.
        if precision_of(model) == BFLOAT16:
            to_plain_run(model)
        else:
            lower_model(model)

    def _open(self, model: Path | bytes) -> Run:
        lowered = _loaded(model)
        locate_weights(lowered, Path() if isinstance(model, bytes) else model.parent)
        self._lower(lowered)
        options = quiet_options()
        # By default ONNX Runtime rounds the activations of some quantised products to 8 bits.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        with temporary_folder() as folder:
            save_in_folder(lowered, folder)
            session = stock_session(folder / MODEL, options)
        types = {tensor.name: numpy_type(tensor.type) for tensor in session.get_inputs()}
        return lambda inputs: run_in_place(session, {name: inputs[name].astype(types[name]) for name in types})


class ReferenceRunner(KvplugLoweredRunner):
    """Applies graph passes to the model before it is lowered."""

    def __init__(self, model: Path, name: str, *passes: Callable[[ir.Model], None]) -> None:
        super().__init__(model, name)
        self._passes = passes

    def _lower(self, model: ir.Model) -> None:
        for apply in (*self._passes, lower_model):
            apply(model)


def _loaded(model: Path | bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(model)) if isinstance(model, bytes) else load_model(model)
