"""Run pytest on a build of the native library with AddressSanitizer and UndefinedBehaviorSanitizer.

`--shipped` takes every instruction set of this CPU, and not the one wide build. Other arguments are pytest's.
"""

import os
import re
import subprocess
import sys

from native_builds import sanitized_folder


def runtimes(library):
    """Python is not instrumented, so these are loaded ahead of it. AddressSanitizer looks for C++'s `throw` at once."""
    linked = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    found = dict(re.findall(r"(lib[\w+]+)\.so\S* => (\S+)", linked))
    if "libasan" not in found:
        sys.exit(f"{library} is not linked to libasan. Delete its folder, and run this with CXX=g++.")
    return f"{found['libasan']} {found['libstdc++']}"


if __name__ == "__main__":
    arguments = [argument for argument in sys.argv[1:] if argument != "--shipped"]
    folder = sanitized_folder(wide="--shipped" not in sys.argv)
    environment = {
        "KVPLUG_TEST_SANITIZED": str(folder),
        "LD_PRELOAD": runtimes(folder / "libkvplug_ort.so"),
        # Python frees little at exit. Recording a stack for each allocation would take most of the time.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:abort_on_error=1",
        "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
    }
    # A report ends the process, and would be lost with what pytest had captured of the file descriptors.
    os.execve(sys.executable, [sys.executable, "-m", "pytest", "--capture=sys", *arguments], os.environ | environment)
