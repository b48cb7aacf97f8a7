"""The anonymous memory of `kvplug export`, sampled from outside. Pages of mapped files are not counted."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kvplug.errors import KvplugError

INTERVAL = 0.005  # seconds
ANONYMOUS = re.compile(r"RssAnon:\s*(\d+) kB")


def export_peaks(model: Path | str, output: Path, options: Sequence[str] = ()) -> dict[str, int]:
    """Export in a new process, and return its largest anonymous memory in each stage, in bytes."""
    command = [sys.executable, "-m", "kvplug_cli", "export", str(model), "-o", str(output), *options]
    peaks: dict[str, int] = {}
    line = "Starting"
    with (
        tempfile.NamedTemporaryFile("w") as log,
        Path(log.name).open() as progress,
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        while process.poll() is None:
            line = (progress.read().strip() or line).splitlines()[-1]
            stage = line.partition(":")[0]
            if found := ANONYMOUS.search(Path(f"/proc/{process.pid}/status").read_text()):
                peaks[stage] = max(peaks.get(stage, 0), 1024 * int(found[1]))
            time.sleep(INTERVAL)
        if process.returncode:
            raise KvplugError(f"The export ended with status {process.returncode}:\n{Path(log.name).read_text()}")
    return peaks
