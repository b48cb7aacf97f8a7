"""Export random checkpoints, and print the peak anonymous memory of each stage.

Other options, such as --weights int4 and --threads 1, go to `kvplug export`. Set TMPDIR to a folder on a disk.
"""

import argparse
import resource

from kvplug.files import temporary_folder
from kvplug_bench.export.checkpoints import SIZES, write_checkpoint
from kvplug_bench.export.peaks import export_peaks


def main() -> None:
    parser = argparse.ArgumentParser("python -m kvplug_bench.export", description=__doc__, allow_abbrev=False)
    parser.add_argument("--size", choices=SIZES, default="1gb")
    parser.add_argument("--layers", type=int, nargs="+", help="Export it with each of these numbers of layers.")
    arguments, options = parser.parse_known_args()
    sizes = SIZES[arguments.size]
    for layers in arguments.layers or [sizes["num_hidden_layers"]]:
        with temporary_folder() as folder:
            parameters = write_checkpoint(folder / "source", **sizes | {"num_hidden_layers": layers})
            print(f"{layers} layers, {parameters / 1e9:.2f}B parameters, {2 * parameters / 1e9:.2f} GB", flush=True)
            start = _children_seconds()
            peaks = export_peaks(folder / "source", folder / "output", options)
            for stage, peak in peaks.items():
                print(f"  {peak / 1e9:5.2f} GB  {stage}")
            written = sum(file.stat().st_size for file in (folder / "output").iterdir())
        seconds = _children_seconds() - start
        print(f"  {max(peaks.values()) / 1e9:5.2f} GB  at most, to write {written / 1e9:.2f} GB in {seconds:.0f} CPU s")


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
