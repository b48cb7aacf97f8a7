"""Following a build, and stopping it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvplug.signals import deferring_signals
from kvplug.trt.library import tensorrt


@contextmanager
def monitor(progress: Callable[[str], object]) -> Iterator[Any]:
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
