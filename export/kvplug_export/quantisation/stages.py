"""What `--weights` and `--kv-cache` do to a folder, with the loss after each."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from kvplug.dtypes import FLOAT8, can_cache
from kvplug.errors import KvplugError
from kvplug.model.folder import MODEL, TOKENIZER, read_manifest
from kvplug.model.spec import CACHE_TYPES
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_export.io.onnx_files import load_model, node_attributes, save_in_folder
from kvplug_export.quantisation.kv_cache import measure_caches, retype_caches
from kvplug_export.quantisation.loss import LossMeter
from kvplug_export.quantisation.weights import quantise_weights, quantiser
from kvplug_export.verify.noise import open_folder
from kvplug_export.verify.perplexity import check_enough_tokens, cut_into_passages, read_text
from kvplug_export.verify.sequences import SAMPLE

KV_CACHE_TYPES = {**{name: CACHE_TYPES[name] for name in ("float16", "bfloat16", "int8")}, "fp8": FLOAT8}
WEIGHT_BITS = {"int8": 8, "int4": 4}


class Quantisation:
    """The quantisation options. Make it before the long work starts, so that bad ones are refused at once."""

    def __init__(self, kv_cache: str | None, weights: str | None, text: str | os.PathLike[str] | None) -> None:
        for name, value, known in (("kv_cache", kv_cache, KV_CACHE_TYPES), ("weights", weights, WEIGHT_BITS)):
            if value is not None and value not in known:
                raise KvplugError(f"{name} is {value!r}, but must be one of {', '.join(known)}.")
        if text is not None and not (kv_cache or weights):
            raise KvplugError("A text is for calibrating and judging kv_cache or weights, but neither is given.")
        self._cache = KV_CACHE_TYPES[kv_cache] if kv_cache else None
        self._weights = weights
        self._text = read_text(SAMPLE if text is None else Path(text)) if self else ""
        if weights:
            quantiser(WEIGHT_BITS[weights])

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
        if self._weights and dtype == "bfloat16":
            raise KvplugError("The weights of a bfloat16 model cannot be quantised. Use float32 or float16.")

    def apply(self, folder: Path, progress: Callable[[str], object]) -> None:
        """Quantise the model in `folder`, which must be a staged one: a failure leaves it in pieces."""
        if not self:
            return
        manifest = read_manifest(folder)
        graph = load_model(folder / MODEL)
        passages = cut_into_passages(self._text, folder, manifest)
        progress("Measuring its perplexity")
        model = open_folder(folder)
        meter = LossMeter(model, passages)
        if self._weights:
            progress(f"Quantising its weights to {self._weights}")
            del model
            quantise_weights(graph, folder, WEIGHT_BITS[self._weights])
            _save_over(graph, folder)
            graph = load_model(folder / MODEL)
            model = open_folder(folder)
            progress("Measuring the loss from its weights")
            meter.measure("weights", model)
        if self._cache is not None:
            progress(f"Calibrating its {self._cache} cache")
            retype_caches(graph, self._cache, measure_caches(model, passages.calibration))
            del model
            ir.save(graph, folder / MODEL)
            manifest = replace(manifest, caches=[replace(cache, dtype=self._cache.name) for cache in manifest.caches])
            manifest.write(folder)
            progress("Measuring the loss from its cache")
            meter.measure("kv_cache", open_folder(folder))
        replace(
            manifest,
            node_attributes=node_attributes(graph),
            weights=self._weights,
            perplexity=meter.perplexity,
            quantisation_loss=meter.loss,
        ).write(folder)


def _save_over(model: ir.Model, folder: Path) -> None:
    """Replace the model in `folder`. The old weights are read while the new ones are written."""
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        save_in_folder(model, Path(aside))
        for file in Path(aside).iterdir():
            file.replace(folder / file.name)
