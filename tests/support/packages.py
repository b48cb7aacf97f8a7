"""Other versions of the packages that are installed."""

import subprocess
import sys


def install_aside(requirement, folder):
    options = ["--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
