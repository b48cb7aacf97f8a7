"""Building a CMake project that the tests need."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def build(source: Path, name: str, *options: str) -> Path:
    """Bring `build/<name>` up to date, and return it."""
    cmake, folder = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake", ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:  # other test processes want it too
        fcntl.flock(lock, fcntl.LOCK_EX)
        # After the first time, the build configures itself.
        if not any(folder.glob("*.so*")):
            _run(cmake, "-S", source, "-B", folder, *options)
        _run(cmake, "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))
    return folder


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"The build failed:\n{result.stdout}")
