"""Count the launches and downloads of a decode step on the `cuda` back end, at batch 64 with top-p sampling.

onnxruntime-gpu's own CUDA provider runs over the tests' null device, so this needs no GPU and times nothing. The last
line is a JSON object.
"""

import argparse
import importlib
import json
import sys
from collections import Counter
from pathlib import Path

import kvplug
from kvplug.errors import KvplugError
from kvplug.model.folder import is_model_folder
from kvplug_cli.text import print_table

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
null_device = importlib.import_module("null_device")

BATCH = 64
PROMPT_TOKENS = 8
LAUNCHES = ("kvplug", "provider", "library")
MEANINGS = {
    "kvplug_launches": "of kvplug's kernels, with sampling, before the step is captured",
    "cuda_provider_launches": "those, the provider's own launches and its cuBLAS calls",
    "device_copies": "copies and fills within the GPU, beside those",
    "downloaded_bytes": "from the GPU to the host",
    "graph_launches": "in a replayed step",
    "launches_outside_the_graph": "in a replayed step",
}


def count_decode_step(folder: Path) -> dict[str, int]:
    """On the null device, run a prefill and two decode steps: the first is captured, and the second replays it."""
    steps = []
    with null_device.skipping_kernels():
        batch = kvplug.LLM(folder, backend="cuda").batch()
        for index in range(BATCH):
            prompt = [3 + index] * PROMPT_TOKENS
            batch.add(prompt, max_new_tokens=4, temperature=0.8, top_p=0.9, seed=index, stop_tokens=())
        for _ in range(3):
            with null_device.recording() as events:
                chunks = batch.step()
            if len(chunks) != BATCH:
                raise KvplugError(f"A step gave {len(chunks)} tokens, and not one for each of {BATCH} requests.")
            steps.append(events)

    _, first, replayed = steps
    kinds = Counter(event.kind for event in first)
    return {
        "kvplug_launches": kinds["kvplug"],
        "cuda_provider_launches": sum(kinds[kind] for kind in LAUNCHES),
        "device_copies": kinds["copy"] + kinds["fill"],
        "downloaded_bytes": max(sum(event.bytes for event in step if event.kind == "download") for step in steps[1:]),
        "graph_launches": sum(event.kind == "graph" for event in replayed),
        "launches_outside_the_graph": sum(event.kind in LAUNCHES and not event.replayed for event in replayed),
    }


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id, or the folder of a transformers model")
    parser.add_argument("folder", type=Path, help="its model folder, which is exported in float16 if it is not there")
    parser.add_argument("--onnxruntime", default=null_device.VERSION, help="the version of onnxruntime-gpu")
    options = parser.parse_args()
    try:
        if not is_model_folder(options.folder):
            importlib.import_module("kvplug_export").export(options.model, options.folder, dtype="float16")
        with null_device.Process(options.onnxruntime) as on_null_device:
            counts = on_null_device(count_decode_step, options.folder)
    except KvplugError as error:
        return f"kvplug: {error}"
    print(f"One decode step of {options.folder} at batch {BATCH}, on onnxruntime-gpu {options.onnxruntime}")
    print_table([[name, f"{count:,}", MEANINGS[name]] for name, count in counts.items()])
    print(json.dumps(counts))
    return 0


if __name__ == "__main__":
    sys.exit(main())
