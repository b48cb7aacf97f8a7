"""Work grows with the layers, and memory not with the weights."""

import cProfile
import pstats
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest

from kvplug_export import rewrite
from support.decoders import FLOAT, HIDDEN, Decoder, save


def calls(layers, folder):
    file = save(Decoder(layers=layers).model(), folder / str(layers), external=True)
    with cProfile.Profile() as profile:
        rewrite(file, folder / f"{layers}-out", check=False)
    return pstats.Stats(profile).total_calls


def test_ten_times_the_layers_take_at_most_ten_times_the_work(tmp_path):
    calls(1, tmp_path)  # imports
    assert calls(40, tmp_path) < 10 * calls(4, tmp_path)


def peak_anonymous_bytes(*arguments):
    with subprocess.Popen([sys.executable, "-m", "kvplug_cli", *map(str, arguments)]) as process:
        peak = 0
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(0.002)
    assert process.returncode == 0
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("size", "limit"), [(2**28, 2**28), pytest.param(5 * 2**29, 2**30, marks=pytest.mark.exhaustive)]
)
def test_weights_are_streamed(size, limit, tmp_path):
    width = size // (2 * HIDDEN * 4)

    def wide(g, hidden):
        for index, shape in enumerate(([HIDDEN, width], [width, HIDDEN])):
            weight = onnx.TensorProto(name=f"wide{index}", data_type=FLOAT, dims=shape, data_location="EXTERNAL")
            for key, value in {"location": "weights", "offset": index * size // 2, "length": size // 2}.items():
                weight.external_data.add(key=key, value=str(value))
            g.initializers.append(weight)
            hidden = g("MatMul", hidden, weight.name)
        return hidden

    file = save(Decoder(final=wide).model(), tmp_path)
    with (tmp_path / "weights").open("wb") as weights:
        weights.truncate(size)
    peak = peak_anonymous_bytes("rewrite", file, "-o", tmp_path / "out", "--no-check")
    print(f"{size / 2**20:.0f} MiB of weights, {peak / 2**20:.0f} MiB of anonymous memory")
    assert peak < limit
    data = tmp_path / "out/model.onnx.data"
    assert data.stat().st_size > size
    data.unlink()
