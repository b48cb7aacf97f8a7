"""What `--weights` and `--kv-cache` do to a folder, with the loss after each."""

import math
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

import onnx_ir as ir

from kvplug.dtypes import FLOAT8, can_cache
from kvplug.errors import KvplugError, check_number
from kvplug.model.folder import MODEL, TOKENIZER, read_manifest
from kvplug.model.spec import CACHE_TYPES
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_export.io.external_data import locate_weights
from kvplug_export.io.onnx_files import load_model, node_attributes, save_in_folder
from kvplug_export.quantisation.calibration import Calibration, calibration_bytes
from kvplug_export.quantisation.kv_cache import check_has_plain_caches, measure_caches, retype_caches
from kvplug_export.quantisation.loss import LossMeter
from kvplug_export.quantisation.texts import calibration_passages
from kvplug_export.quantisation.weights import (
    DEFAULT_BITS,
    INT4_BITS,
    INT8_BITS,
    WEIGHT_FORMATS,
    bits_per_weight,
    check_has_targets,
    is_quantised,
    quantise_weights,
)
from kvplug_export.verify.noise import open_folder
from kvplug_export.verify.perplexity import Passages, check_enough_tokens, cut_into_passages, read_text
from kvplug_export.verify.sequences import SAMPLE

Progress = Callable[[str], object]

KV_CACHE_TYPES = {**{name: CACHE_TYPES[name] for name in ("float16", "bfloat16", "int8")}, "fp8": FLOAT8}


class Quantisation:
    """The quantisation options. Make it before the long work starts, so that bad ones are refused at once."""

    def __init__(
        self, kv_cache: str | None, weights: str | None, text: str | os.PathLike[str] | None, bits: float | None = None
    ) -> None:
        for name, value, known in (("kv_cache", kv_cache, KV_CACHE_TYPES), ("weights", weights, WEIGHT_FORMATS)):
            if value is not None and value not in known:
                raise KvplugError(f"{name} is {value!r}, but must be one of {', '.join(known)}.")
        if text is not None and not (kv_cache or weights):
            raise KvplugError("A text is for calibrating and judging kv_cache or weights, but neither is given.")
        if bits is not None:
            if weights != "int4":
                raise KvplugError("bits is the size budget of int4 weights, which are not asked for.")
            check_number("bits", bits, Real, INT4_BITS, INT8_BITS)
        self._cache = KV_CACHE_TYPES[kv_cache] if kv_cache else None
        self._weights = weights
        self._bits = DEFAULT_BITS if bits is None else float(bits)
        self._text = read_text(SAMPLE if text is None else Path(text)) if self else ""
        self._has_own_text = text is not None

    def __bool__(self) -> bool:
        return self._cache is not None or self._weights is not None

    def check_text(self, folder: Path) -> None:
        """Refuse a model without a tokenizer in `folder`, and a text that is too short."""
        if not self:
            return
        if not (folder / TOKENIZER).exists():
            raise KvplugError(f"kv_cache and weights are judged on text, but the model has no {TOKENIZER}.")
        check_enough_tokens(Tokenizer(folder, {}).encode(self._text))

    def check_type(self, dtype: str) -> None:
        if self._cache is not None and not can_cache(CACHE_TYPES[dtype], self._cache):
            raise KvplugError(f"kv_cache is {self._cache}, but in a {dtype} model it must be that, int8 or fp8.")

    def needs(self, shapes: Sequence[tuple[int, ...]], tables: Sequence[tuple[int, ...]]) -> tuple[int, int]:
        """Estimate the bytes of memory and of disk that `apply` adds.

        `tables` are the shapes of the embeddings and the LM head, and `shapes` those of the model's other matrices.
        """
        if not self._weights:
            return 0, 0
        sizes = [math.prod(shape) for shape in (*shapes, *tables)]
        memory = max(2 * max(sizes), calibration_bytes(shapes) if self._weights == "int4" else 0)
        return memory, math.ceil(2 * sum(sizes) * INT8_BITS / 8)  # the scratch files, and the new weights

    def apply(self, folder: Path, progress: Progress, source: Path | None = None) -> None:
        """Quantise the model in `folder`, which must be a staged one: a failure leaves it in pieces.

        With a `source`, `folder` has only the manifest and the text files, and the model is read from that folder.
        """
        if not self:
            return
        source = source or folder
        manifest = read_manifest(folder)
        model = load_model(source / MODEL)
        locate_weights(model, source)
        if self._weights:
            check_has_targets(model.graph)
        if self._cache is not None:
            check_has_plain_caches(manifest)
        passages = cut_into_passages(self._text, folder, manifest)
        progress("Measuring its perplexity")
        is_exact = not (manifest.perplexity or is_quantised(model.graph))
        meter = LossMeter(open_folder(source), passages, "unquantised" if is_exact else "source")

        if self._weights or source != folder:
            self._write_weights(model, source, folder, passages, progress)
            model = load_model(folder / MODEL)
        if self._weights:
            progress("Measuring the loss from its weights")
            meter.measure("weights", open_folder(folder))
            meter.loss["weights"]["bits_per_weight"] = bits_per_weight(model.graph)
        if self._cache is not None:
            progress(f"Calibrating its {self._cache} cache")
            retype_caches(model, self._cache, measure_caches(open_folder(folder), passages.calibration))
            ir.save(model, folder / MODEL)
            manifest = replace(manifest, caches=[replace(cache, dtype=self._cache.name) for cache in manifest.caches])
            manifest.write(folder)
            progress("Measuring the loss from its cache")
            meter.measure("kv_cache", open_folder(folder))
        replace(
            manifest,
            node_attributes=node_attributes(model),
            weights=self._weights or manifest.weights,
            perplexity=meter.perplexity,
            quantisation_loss=meter.loss,
        ).write(folder)

    def _write_weights(
        self, model: ir.Model, source: Path, folder: Path, passages: Passages, progress: Progress
    ) -> None:
        """Write the model over any in `folder`, whose weights are read meanwhile. Quantise them first, if asked."""

        def calibrate(model: ir.Model) -> Calibration:
            manifest = read_manifest(folder)
            own = passages.calibration if self._has_own_text else []
            return Calibration(model, source / MODEL, manifest.spec, calibration_passages(own, folder, manifest))

        with tempfile.TemporaryDirectory(dir=folder) as scratch, tempfile.TemporaryDirectory(dir=folder) as aside:
            if self._weights:
                quantise_weights(model, self._weights, self._bits, calibrate, Path(scratch), progress)
            save_in_folder(model, Path(aside), lambda count: progress(f"Writing the quantised model: {count}"))
            for file in Path(aside).iterdir():
                file.replace(folder / file.name)
