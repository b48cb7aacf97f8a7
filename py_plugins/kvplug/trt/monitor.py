"""Following a build, and stopping it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from kvplug.trt.library import tensorrt


@contextmanager
def monitor(progress: Callable[[str], object]) -> Iterator[Any]:
    """It also stops the build on Ctrl-C, which TensorRT would swallow if it were raised inside a callback."""
    interrupted, steps = threading.Event(), {}

    class Monitor(tensorrt().IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps
            progress(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            progress(f"{phase_name}: {step + 1} of {steps.get(phase_name, step + 1)}")
            return not interrupted.is_set()

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

    with ExitStack() as stack:
        usual = signal.default_int_handler
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is usual:
            signal.signal(signal.SIGINT, lambda *_: interrupted.set())
            stack.callback(signal.signal, signal.SIGINT, usual)
        yield Monitor()
    if interrupted.is_set():
        raise KeyboardInterrupt
