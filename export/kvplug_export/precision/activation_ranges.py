"""Measuring the activation ranges of a traced model on sample sequences."""

import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import tokenizers

from kvplug.backends.base import allocate_caches
from kvplug.dtypes import Array
from kvplug.graph.toolkit import FLOAT, Builder, Weight, all_values, stored_weight, tensor_of
from kvplug.model.folder import MODEL, TOKENIZER
from kvplug.model.spec import ModelSpec
from kvplug.model.step import completed
from kvplug.ort.binding import run_in_place
from kvplug.ort.session import create_cpu_session, quiet_options, translate_errors
from kvplug_export.io.chunks import chunks_of
from kvplug_export.io.onnx_files import save_in_folder
from kvplug_export.threads import session_threads
from kvplug_export.verify.replay import chunked_steps
from kvplug_export.verify.sequences import random_corpus, sample_corpus

# Short steps, because the session may hold every tensor of a step until it has reduced them.
CHUNK = 32
MAX_LENGTH = 512
MAX_SPECIAL_TOKENS = 128  # some tokenizers reserve thousands


def calibration_sequences(folder: Path, vocab_size: int, max_context: int) -> list[Array]:
    """Return text, random tokens, and text after the special tokens, which tend to have the largest activations."""
    length = min(MAX_LENGTH, max_context)
    corpus = sample_corpus(folder, vocab_size)
    sequences = [corpus.cut(0, length), random_corpus(vocab_size).cut(0, length)]
    if (folder / TOKENIZER).exists():
        added = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER)).get_added_tokens_decoder()
        special = sorted(token for token, entry in added.items() if entry.special and token < vocab_size)
        prefix = np.array(special[:MAX_SPECIAL_TOKENS], np.int64)
        sequences.append(np.concatenate([prefix, corpus.cut(0, CHUNK)])[:length])
    return sequences


def measure_ranges(model: ir.Model, spec: ModelSpec, sequences: Sequence[Array], scratch: Path) -> dict[str, float]:
    """Return the largest magnitude in each float32 tensor, by name. The weights are copied to `scratch` meanwhile."""
    observed = model.clone()
    op = Builder(observed.graph)
    ranges = {}
    output_names = {}
    largest_in = cache(_largest_in)  # a tied weight has several readers
    for value in list(all_values(observed)):
        if value.name is None or value.type != ir.TensorType(FLOAT) or value.is_graph_input():
            continue
        if weight := stored_weight(value):
            ranges[value.name] = largest_in(weight.scales or weight.data) * _largest_level(weight)
        else:
            with op.after(value):
                largest = op("ReduceMax", op("Abs", value), keepdims=0)
            largest.type = value.type
            observed.graph.outputs.append(largest)
            output_names[value.name] = str(largest.name)

    caches = allocate_caches(spec, 1, MAX_LENGTH, np.zeros)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save_in_folder(observed, Path(folder))
        session = create_cpu_session(Path(folder, MODEL), quiet_options(session_threads()), streamed=True, exact=True)
        for tokens in sequences:
            for step in chunked_steps(tokens.tolist(), CHUNK, 1, MAX_LENGTH, all_logits=True):
                with translate_errors("it fails in float32"):
                    results = run_in_place(session, completed(step, spec).inputs() | caches)
                ranges |= {name: max(ranges.get(name, 0), float(results[peak])) for name, peak in output_names.items()}
    return ranges


def _largest_in(initializer: ir.Value) -> float:
    chunks = chunks_of(tensor_of(initializer))
    return max(float(np.abs(chunk.astype(np.float32, copy=False)).max(initial=0)) for chunk in chunks)


def _largest_level(weight: Weight) -> float:
    """Return the most that a quantised weight's scales can be multiplied by, or 1 for floats."""
    if weight.scales is None:
        return 1
    dtype = tensor_of(weight.data).dtype
    finfo: Any = ml_dtypes.finfo
    return float(finfo(dtype.numpy()).max) if dtype.is_floating_point() else 2.0**dtype.bitwidth
