"""The native library, built for AArch64 and run under qemu-user."""

import os
import shutil
import subprocess
from pathlib import Path

from cmake_build import build

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def is_installed():
    return all(map(shutil.which, (COMPILER, EMULATOR)))


def library_folder(shipped):
    """Optimising takes most of a build's time."""
    options = [f"-DCMAKE_CXX_COMPILER={COMPILER}", f"-DCMAKE_BUILD_TYPE={'Release' if shipped else 'None'}"]
    return build(Path(__file__).parent, "arm" if shipped else "arm-quick", *options)


def start_host(shipped, core="cortex-a53"):
    """The default is of the first generation of cores: an instruction from a later extension would stop it."""
    folder = library_folder(shipped)
    libc = subprocess.check_output([COMPILER, "-print-file-name=libc.so.6"], text=True).strip()
    command = [EMULATOR, "-cpu", core, "-L", Path(libc).resolve().parent.parent]
    return subprocess.Popen(
        [*command, folder / "host", folder / "libkvplug_ort.so"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"PATH": os.environ["PATH"]},
    )
