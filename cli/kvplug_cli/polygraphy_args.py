"""The flags that kvplug adds to `polygraphy run`. Every run of that command imports this, so it imports little."""

from typing import Any

from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import DataLoaderArgs, ModelArgs, OnnxLoadArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import Script, make_invocable

PACKAGE = "kvplug_cli.polygraphy"
BUILDER_FLAGS = (
    "trt_min_shapes",
    "trt_opt_shapes",
    "trt_max_shapes",
    "trt_outputs",
    "tf32",
    "fp16",
    "bf16",
    "fp8",
    "int8",
)


class _RunnerArgs(BaseRunnerArgs):
    runner: str
    flag: str
    title: str
    options: dict[str, Any] | None = None  # the runner's keyword arguments

    def get_name_opt_impl(self) -> tuple[str, str]:
        return self.title, self.flag

    def add_to_script_impl(self, script: Script) -> None:
        loading = self.arg_groups[OnnxLoadArgs]
        if loading.must_use_onnx_loader():
            model = loading.add_to_script(script, serialize_model=True)
        else:
            model = self.arg_groups[ModelArgs].path
        script.add_import(imports=[self.runner], frm=PACKAGE)
        script.add_runner(make_invocable(self.runner, model, **self.options or {}))
        # Polygraphy has no hook for a default data loader, and asks for its own after the runners are added.
        if (data := self.arg_groups[DataLoaderArgs]).is_using_random_data():
            data.add_to_script_impl = self._add_step_loader

    def _add_step_loader(self, script: Script) -> Any:
        model = self.arg_groups[ModelArgs]
        data = self.arg_groups[DataLoaderArgs]
        if data.val_range:
            G_LOGGER.warning("--val-range is ignored: kvplug's runners need inputs that make a valid step.")
        shapes = {name: list(entry.shape) for name, entry in model.input_shapes.items()}
        script.add_import(imports=["StepLoader"], frm=PACKAGE)
        return script.set_data_loader(
            make_invocable(
                "StepLoader", model.path, seed=data.seed, iterations=data.iterations, input_shapes=shapes or None
            )
        )


class OrtRunnerArgs(_RunnerArgs):
    """
    kvplug Inference: running kvplug's ops on ONNX Runtime.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - DataLoaderArgs
    """

    runner = "KvplugOrtRunner"
    flag = "kvplug-ort"
    title = "ONNX Runtime with kvplug's kernels"


class CudaRunnerArgs(_RunnerArgs):
    """
    kvplug CUDA Inference: running kvplug's ops on ONNX Runtime's CUDA provider.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - DataLoaderArgs
    """

    runner = "KvplugCudaRunner"
    flag = "kvplug-cuda"
    title = "ONNX Runtime's CUDA provider with kvplug's kernels"


class TrtRunnerArgs(_RunnerArgs):
    """
    kvplug TensorRT Inference: running kvplug's ops as TensorRT plugins.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - DataLoaderArgs
    """

    runner = "KvplugTrtRunner"
    flag = "kvplug-trt"
    title = "TensorRT with kvplug's plugins"

    def parse_impl(self, args: Any) -> None:
        self.options = {"save_engine": getattr(args, "save_engine", None)}
        self._ignored = [f"--{name.replace('_', '-')}" for name in BUILDER_FLAGS if getattr(args, name, None)]

    def add_to_script_impl(self, script: Script) -> None:
        if self.arg_groups[ModelArgs].model_type == "engine":
            G_LOGGER.critical("--kvplug-trt builds from an ONNX file. For a saved engine: kvplug compare --backend trt")
        if self._ignored:
            G_LOGGER.warning(
                f"--kvplug-trt ignores {', '.join(self._ignored)}: types and shapes follow from the model."
            )
        super().add_to_script_impl(script)


class LoweredRunnerArgs(_RunnerArgs):
    """
    kvplug Lowered Inference: running kvplug's ops as standard ONNX ops, on stock ONNX Runtime.

    Depends on:

        - ModelArgs
        - OnnxLoadArgs
        - DataLoaderArgs
    """

    runner = "KvplugLoweredRunner"
    flag = "kvplug-lowered"
    title = "ONNX Runtime with kvplug's ops lowered to standard ones"


def argument_groups() -> list[BaseRunnerArgs]:
    return [OrtRunnerArgs(), CudaRunnerArgs(), TrtRunnerArgs(), LoweredRunnerArgs()]
