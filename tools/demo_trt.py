"""Export a model in float16, build its engine, compare it, and answer a question through the plugins.

Without a GPU and TensorRT, it uses the PTX emulator and the TensorRT stand-in of the tests.
"""

import argparse
import importlib
import importlib.util
import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import kvplug
from kvplug.errors import KvplugError
from kvplug.graph.passes.attention_layers import fuse_attention_layers
from kvplug.model.folder import MODEL, read_manifest
from kvplug.ops.schema import DOMAIN, FUSED_DOMAIN
from kvplug_cli.text import print_table, printable
from kvplug_export.io.onnx_files import load_model

TESTS = Path(__file__).resolve().parent.parent / "tests"
STAND_IN = TESTS / "tensorrt_host/shim"
sys.path.append(str(TESTS))
emulator = importlib.import_module("emulator")

QUESTION = "Why is the sky blue?"
NEW_TOKENS = 16
# The stand-in runs the whole graph at each profile's largest shapes as it builds.
MAX_BATCH = 4
MAX_TOKENS = 256
MAX_CONTEXT = 1024
# What each op launches in every step.
KERNELS = {
    **dict.fromkeys(("AttentionLayer", "LatentLayer", "HybridLatentLayer"), ("cache write", "attention")),
    **dict.fromkeys(("XQAAttention", "MLAPrefill", "MLADecode"), ("attention",)),
    "ReshapeAndCache": ("cache write",),
    **dict.fromkeys(("AttentionSchedule", "MergeAttention"), ()),
}
EMULATED = (
    "There is no GPU with TensorRT here, so this run is emulated. The plugins and the compiled CUDA kernels are the\n"
    "real ones, but a PTX emulator runs the kernels on the CPU, and a stand-in replaces TensorRT's builder and\n"
    "runtime, with NumPy for the standard ops. It shows results, and nothing about speed."
)


def use_emulator() -> None:
    """Make the emulator and the stand-in the CUDA driver and the TensorRT of this process and its children."""
    emulator.load()
    sys.path.insert(0, str(STAND_IN))
    for variable, folders in {"LD_LIBRARY_PATH": [emulator.library_folder()], "PYTHONPATH": [STAND_IN, TESTS]}.items():
        paths = [*map(str, folders), os.environ.get(variable)]
        os.environ[variable] = os.pathsep.join(filter(None, paths))


def run_kvplug(*arguments: object) -> None:
    words = [*map(str, arguments)]
    print(f"\n$ kvplug {shlex.join(words)}", flush=True)
    if subprocess.run([sys.executable, "-m", "kvplug_cli", *words]).returncode:
        raise KvplugError(f"The demo stopped, since `kvplug {words[0]}` failed.")


@contextmanager
def recording_plugins() -> Iterator[dict[int, str]]:
    """Yield the op of each plugin layer that TensorRT enqueues in the block, by the layer's identity."""
    from kvplug.trt.plugin import Plugin

    layers: dict[int, str] = {}
    enqueue = Plugin.enqueue

    def recorded(plugin: Plugin, *arguments: Any) -> None:
        enqueue(plugin, *arguments)
        layers[id(plugin.node)] = plugin.node.op.name  # a layer's clones share their node

    with patch.object(Plugin, "enqueue", recorded):
        yield layers


def layer_nodes(folder: Path) -> Counter[str]:
    """Count the kvplug nodes of the graph that an engine is built from, in which each attention layer is one."""
    model = load_model(folder / MODEL)
    fuse_attention_layers(model)
    return Counter(node.op_type for node in model.graph if node.domain in (DOMAIN, FUSED_DOMAIN))


def count_kernel_runs(kernels: Sequence[str]) -> Counter[str]:
    """Count the cache writes and the attentions in a list of launches.

    An attention may take several kernels. The first follows its layer's cache write, or else its own schedule.
    """
    writes = sum(map(kernels.count, ("prepare_layer", "reshape_and_cache")))
    attentions = sum(
        first in ("prepare_layer", "schedule") and second.startswith(("tensor_", "plain_", "wgmma_"))
        for first, second in pairwise(kernels)
    )
    return Counter({"cache write": writes, "attention": attentions})


def by_kernel(ops: Counter[str]) -> Counter[str]:
    return Counter(kernel for op in ops.elements() for kernel in KERNELS[op])


def check_counts(nodes: Counter[str], layers: Counter[str], kernels: Sequence[str] | None, steps: int) -> None:
    """Print the counts, and raise unless every node ran as a plugin and, in every step, launched its kernels."""
    rows = [[op, str(nodes[op]), str(layers[op])] for op in nodes | layers]
    print_table([["op", "kvplug nodes in the fused graph", "plugin layers that ran"], *rows])
    if not nodes or layers != nodes:
        raise KvplugError(f"The graph has {nodes.total()} kvplug nodes, but {layers.total()} plugin layers ran.")
    if kernels is None:
        print(f"\nAll {nodes.total()} kvplug nodes ran as plugins. Launches are counted only in the emulator.")
        return

    found = count_kernel_runs(kernels)
    expected = {kernel: count * steps for kernel, count in by_kernel(nodes).items()}
    rows = [[kernel, str(count), str(found[kernel])] for kernel, count in expected.items()]
    print()
    print_table([["CUDA kernel", f"nodes x {steps} steps", "runs in the emulator"], *rows])
    # An MLA model has a schedule that only its prefills launch.
    if found != Counter(expected) or kernels.count("schedule") < steps:
        raise KvplugError("The emulator's launches do not match the graph's kvplug nodes.")
    print(f"\nAll {nodes.total()} kvplug nodes ran as plugins, and launched {len(kernels)} kernels in {steps} steps.")


def answer(folder: Path, emulated: bool) -> None:
    """Answer the question with the folder's engine, and check what ran."""
    print(f"\n> {QUESTION}", flush=True)
    steps = 0
    with recording_plugins() as layers, emulator.profile() if emulated else nullcontext() as launches:
        batch = kvplug.LLM(folder, backend="trt").batch()
        batch.add(QUESTION, max_new_tokens=NEW_TOKENS)
        while batch:
            steps += 1
            for chunk in batch.step():
                print(printable(chunk.text), end="", flush=True)
    print("\n")
    kernels = None if launches is None else [launch.kernel for launch in launches]
    check_counts(layer_nodes(folder), Counter(layers.values()), kernels, steps)


def demo(model: str, folder: Path) -> None:
    emulated = not (emulator.real_gpu() and importlib.util.find_spec("tensorrt"))
    print(EMULATED if emulated else "This run uses the GPU and TensorRT.", flush=True)
    if emulated:
        print("Starting the emulator, which is compiled on first use.", flush=True)
        use_emulator()
    run_kvplug("export", model, "-o", folder, "--dtype", "float16")
    context = min(MAX_CONTEXT, read_manifest(folder).max_context)
    run_kvplug("build", folder, "--max-batch", MAX_BATCH, "--max-tokens", MAX_TOKENS, "--max-context", context)
    run_kvplug("compare", folder, "--backend", "trt")
    answer(folder, emulated)
    if emulated:
        print("This was the emulator and the stand-in, not a GPU and TensorRT.")


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id, or the folder of a transformers model")
    parser.add_argument("folder", type=Path, help="the model folder to write")
    options = parser.parse_args()
    try:
        demo(options.model, options.folder)
    except KvplugError as error:
        return f"kvplug: {error}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
