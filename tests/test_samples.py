import subprocess
import sys
from pathlib import Path

import kvplug

SAMPLES = Path(__file__).parent.parent / "samples"


def run(sample, *arguments):
    return subprocess.check_output([sys.executable, SAMPLES / sample, *arguments], text=True)


def test_paged_attention():
    assert float(run("paged_attention.py").split()[-1]) < 1e-5


def test_own_loop(llama):
    (expected,) = kvplug.LLM(llama).generate([[5, 6, 7]], max_new_tokens=20, stop_tokens=[])
    assert run("own_loop.py", llama, "5", "6", "7").split() == list(map(str, expected.tokens))
