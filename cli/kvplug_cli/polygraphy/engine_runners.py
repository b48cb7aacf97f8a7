"""Runners for TensorRT."""

from pathlib import Path

from polygraphy.logger import G_LOGGER

from kvplug.backends.trt import TrtModel
from kvplug.cuda import driver
from kvplug.files import check_writable, staged_file
from kvplug.model.spec import WINDOW_INPUTS
from kvplug.trt import register
from kvplug.trt.builder import build_engine
from kvplug.trt.engine import Engine
from kvplug.trt.shapes import Profile, ShapeRange
from kvplug_cli.polygraphy.runners import Arrays, InPlaceRunner, ModelSource, Run

# Room for the default steps, so that they share one engine.
USUAL_SIZES = {"tokens": 256, "batch": 8, "table_width": 32, "num_blocks": 64, "rows": 256, "keys": 256}


class KvplugTrtRunner(InPlaceRunner):
    """Builds a TensorRT engine with kvplug's plugins for the first inputs, and again for any that it cannot take."""

    prefix = "kvplug-trt-runner"

    def __init__(self, model: ModelSource, name: str | None = None, save_engine: str | Path | None = None) -> None:
        super().__init__(model, name)
        self._engine_path = Path(save_engine) if save_engine else None

    def _open(self, model: Path | bytes) -> Run:
        check_writable(self._engine_path)
        register()
        driver.bindings()
        self._source = model
        self._engine: Engine | None = None
        return lambda inputs: self._engine.run(inputs) if self._engine else {}

    def _prepare(self, inputs: Arrays) -> None:
        if self._engine and all(shapes.holds(inputs[name].shape) for name, shapes in self._engine.profiles[0].items()):
            return
        G_LOGGER.info(f"{self.name:35} | Building an engine")
        self._engine = None
        serialised = build_engine(self._source, [profile] if (profile := self._profile(inputs)) else [])
        if self._engine_path:
            with staged_file(self._engine_path) as staged:
                staged.write_bytes(serialised)
        self._engine = Engine(serialised)

    def _profile(self, inputs: Arrays) -> Profile:
        """Return a profile with a range for each size that changes between steps, and the others as in `inputs`."""
        free = {
            size: dim for dim, size in self._inputs.named_sizes() if isinstance(size, str) and dim.name in USUAL_SIZES
        }

        def bounds(declared: int | str, size: int) -> tuple[int, int]:
            if not isinstance(declared, str) or not (dim := free.get(declared)):
                return size, size
            return min(size, 1 + dim.plus), max(size, USUAL_SIZES[dim.name] + dim.plus)

        profile = {}
        for name, declared in self._inputs.shapes.items():
            if any(isinstance(size, str) for size in declared):
                least, most = zip(*map(bounds, declared, inputs[name].shape), strict=True)
                profile[name] = ShapeRange(least, inputs[name].shape, most)
        return profile

    def deactivate_impl(self) -> None:
        self._engine = None
        super().deactivate_impl()


class SavedEngineRunner(InPlaceRunner):
    """Runs the engine that `kvplug build` made."""

    prefix = "kvplug-engine-runner"

    def __init__(self, model: Path, built: TrtModel, name: str) -> None:
        super().__init__(model, name)
        self._built = built

    def _open(self, model: Path | bytes) -> Run:
        def run(inputs: Arrays) -> Arrays:
            # Window layers that have a pool of their own use the same block numbers in it.
            for_windows = {own: inputs[stored] for stored, own in WINDOW_INPUTS.items()}
            return self._built.engine.run({**inputs, **for_windows}, in_place=self._built.has_plugins)

        return run
