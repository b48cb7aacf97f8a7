"""The libraries that the tests build for themselves. As a script it builds them ahead, with no package installed."""

import emulator
from cmake_build import ROOT, build


def wide_library():
    options = ["-DKVPLUG_PORTABLE_ONLY=ON", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-DKVPLUG_WIDE"]
    return build(ROOT, "wide", *options) / "libkvplug_ort.so"


if __name__ == "__main__":
    emulator.library_folder()
    wide_library()
