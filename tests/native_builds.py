"""The libraries that the tests build for themselves. As a script it builds them ahead, with no package installed."""

import emulator
from cmake_build import ROOT, build

SANITIZED = "-O0 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"


def sanitized_folder(wide):
    """`wide` has the portable source alone, with AVX-512's vector width and register tiles, which any CPU can run."""
    options = ["-DCMAKE_BUILD_TYPE=None", f"-DKVPLUG_PORTABLE_ONLY={wide}"]
    options.append(f"-DCMAKE_CXX_FLAGS={SANITIZED}{' -DKVPLUG_WIDE' * wide}")
    return build(ROOT, "sanitized-wide" if wide else "sanitized", *options)


if __name__ == "__main__":
    emulator.library_folder()
    sanitized_folder(wide=True)
