"""Building the TensorRT engine of a model folder."""

from contextlib import ExitStack
from pathlib import Path

from kvplug.backends.windows import window_pass
from kvplug.cuda import driver
from kvplug.files import check_writable, staged_file, temporary_folder
from kvplug.graph.passes.tensorrt_weights import resident_bytes
from kvplug.graph.passes.weight_ops import group_experts, read_stored_weights
from kvplug.model.folder import MODEL, read_manifest
from kvplug.trt.builder import build_engine
from kvplug.trt.metadata import ENGINE, EngineMetadata, digests
from kvplug.trt.profiles import EngineSizes, Memory, profiles
from kvplug_export.io.onnx_files import load_model, weight_files
from kvplug_export.lowering.files import lower
from kvplug_export.pipeline import Progress


def card_memory(folder: Path, plugins: bool) -> Memory:
    """Return the memory of the card that TensorRT builds for, and what the folder's weights will take of it."""
    model = load_model(folder / MODEL)
    if plugins:
        group_experts(model)
        read_stored_weights(model)
    return Memory(int(driver.call("cuDeviceTotalMem", driver.default_device())), resident_bytes(model))


def write_engine(
    folder: Path, output: Path, sizes: EngineSizes, *, plugins: bool, alias_caches: bool, progress: Progress
) -> None:
    """Build the folder's model, or without `plugins` its lowered form, and write the engine to `output`."""
    source = folder / MODEL
    weight_files(load_model(source))
    check_writable(output)
    with ExitStack() as stack:
        if not plugins:
            progress("Lowering")
            lowered = stack.enter_context(temporary_folder()) / "lowered"
            lower(source, lowered)
            source = lowered / MODEL
        manifest = read_manifest(folder)
        first_pass = None
        # An engine for the user's own code keeps the documented inputs.
        if plugins and output.resolve() == (folder / ENGINE).resolve():
            manifest, first_pass = window_pass(manifest, source)
        ranges = profiles(manifest.spec, sizes)
        windows = {cache.name: cache.window for cache in manifest.caches if cache.window}
        name = str(EngineMetadata(sizes, plugins, digests(folder), windows))
        engine = build_engine(
            source, ranges, name=name, alias_caches=alias_caches, fuse=plugins, first_pass=first_pass, progress=progress
        )
    with staged_file(output) as staged:
        staged.write_bytes(engine)
