"""Building a serialised engine from an ONNX model."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import onnx

from kvplug.cuda import driver
from kvplug.cuda.launch import CacheCopyWarning
from kvplug.errors import KvplugError
from kvplug.files import cache_folder, staged_file
from kvplug.signals import deferring_signals
from kvplug.trt.library import failure, forget_causes, is_rtx, logger, product, tensorrt
from kvplug.trt.parsing import check_model
from kvplug.trt.registry import register
from kvplug.trt.shapes import Profile


def build_engine(
    model: Path | bytes,
    profiles: Sequence[Profile],
    *,
    name: str = "",
    alias_caches: bool = False,
    fuse: bool = False,
    first_pass: Callable[[onnx.ModelProto], None] | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> bytes:
    """Build a strongly typed engine, with TF32 off so that float32 stays exact.

    `name` becomes the engine's name. With `fuse`, each attention layer becomes one plugin node. `first_pass` changes
    the graph in place, before any other pass, and may add inputs.
    """
    trt = tensorrt()
    checked = check_model(model, fuse, first_pass)
    if checked.has_plugins:
        register()
    # TensorRT-RTX builds without a GPU. TensorRT needs one, and may crash if there is none.
    with nullcontext() if is_rtx() else driver.on_device(driver.default_device()), ExitStack() as stack:
        forget_causes()
        builder = trt.Builder(logger())
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)
        if checked.has_plugins:
            from kvplug.trt.plugin import building

            stack.enter_context(building(alias_caches))
            config.set_preview_feature(trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03, alias_caches)

        progress("Parsing the model")
        parser = trt.OnnxParser(network, logger())  # it owns the weights, so it must outlive the build
        checked.parse(parser)
        network.name = name or network.name
        for ranges in profiles:
            profile = builder.create_optimization_profile()
            for tensor, shapes in ranges.items():
                profile.set_shape(tensor, *shapes)
            config.add_optimization_profile(profile)

        config.progress_monitor = stack.enter_context(_monitor(progress))
        # If the builder times a plugin, it gives every tensor a buffer of its own.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=CacheCopyWarning))
        with nullcontext() if is_rtx() else _timing_cache(config):
            serialised = builder.build_serialized_network(network, config)
    if serialised is None:
        raise failure(f"{product()} cannot build the engine")
    return bytes(serialised)


@contextmanager
def _timing_cache(config: Any) -> Iterator[None]:
    """Load the timing cache for a build, and save it afterwards. It only saves time, so failures are ignored."""
    key = re.sub(r"\W+", "-", f"{product()} {driver.device_name(driver.default_device())}")
    path = cache_folder() / "timings" / f"{key}.cache"
    stored = b""
    with suppress(OSError):
        stored = path.read_bytes()
    for content in dict.fromkeys([stored, b""]):  # an empty cache, if TensorRT rejects the stored one
        if (timings := config.create_timing_cache(content)) and config.set_timing_cache(timings, False):
            break
    forget_causes()
    yield
    with suppress(KvplugError), staged_file(path) as staged:
        staged.write_bytes(bytes(config.get_timing_cache().serialize()))


@contextmanager
def _monitor(progress: Callable[[str], object]) -> Iterator[Any]:
    """Yield a progress monitor for TensorRT, which also stops the build on Ctrl-C, SIGTERM or SIGHUP."""
    steps = {}

    class Monitor(tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps
            progress(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            progress(f"{phase_name}: {step + 1} of {steps.get(phase_name, step + 1)}")
            return not signals

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

    # TensorRT would swallow an exception that a signal raised inside a callback.
    with deferring_signals() as signals:
        yield Monitor()
