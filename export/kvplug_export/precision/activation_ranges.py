"""How large each tensor of a traced model gets on sample sequences."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import tokenizers

from kvplug.backends.base import allocate_caches
from kvplug.dtypes import Array
from kvplug.graph.passes.upcast import FLOAT, append, values
from kvplug.model.folder import MODEL, TOKENIZER
from kvplug.model.spec import ModelSpec, Step
from kvplug.model.step import Segment, completed, pack_step
from kvplug.ort.binding import run_in_place
from kvplug.ort.session import create_cpu_session, plain_errors, quiet_options
from kvplug_export.io.onnx_files import save_in_folder
from kvplug_export.verify.sequences import random_corpus, sample_corpus

# Short steps, because the session may hold every tensor of a step until it has taken their peaks.
CHUNK = 32
LONGEST = 512
CONTROLS = 128  # some tokenizers reserve thousands


def peak_sequences(folder: Path, vocab_size: int, max_context: int) -> list[Array]:
    """Return text, random tokens, and text after the control tokens, for which models keep their largest values."""
    length = min(LONGEST, max_context)
    corpus = sample_corpus(folder, vocab_size)
    sequences = [corpus.cut(0, length), random_corpus(vocab_size).cut(0, length)]
    if (folder / TOKENIZER).exists():
        added = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER)).get_added_tokens_decoder()
        controls = sorted(token for token, entry in added.items() if entry.special and token < vocab_size)
        sequences.append(np.concatenate([np.array(controls[:CONTROLS], np.int64), corpus.cut(0, CHUNK)])[:length])
    return sequences


def measure_peaks(model: ir.Model, spec: ModelSpec, sequences: Sequence[Array], scratch: Path) -> dict[str, float]:
    """The largest magnitude in each float32 tensor, by name. The weights are written under `scratch` meanwhile."""
    watched, peaks, outputs = model.clone(), {}, {}
    for value in list(values(watched)):
        if value.name is None or value.type != ir.TensorType(FLOAT) or value.is_graph_input():
            continue
        if value.const_value is not None:
            peaks[value.name] = float(np.abs(value.const_value.numpy()).max(initial=0))
        else:
            peak = append(append(value, "Abs", FLOAT), "ReduceMax", FLOAT, keepdims=0)
            watched.graph.outputs.append(peak)
            outputs[value.name] = str(peak.name)

    caches = allocate_caches(spec, 1, LONGEST, np.zeros)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        save_in_folder(watched, Path(folder))
        session = create_cpu_session(Path(folder, MODEL), quiet_options())
        for step in _steps(sequences):
            with plain_errors("it fails in float32"):
                results = run_in_place(session, completed(step, spec).inputs() | caches)
            peaks |= {name: max(peaks.get(name, 0), float(results[peak])) for name, peak in outputs.items()}
    return peaks


def _steps(sequences: Sequence[Array]) -> Iterator[Step]:
    for sequence in sequences:
        for start in range(0, min(len(sequence), LONGEST), CHUNK):
            tokens = sequence[start : start + CHUNK].tolist()
            yield pack_step([Segment(tokens, start, [0], len(tokens))], LONGEST)
