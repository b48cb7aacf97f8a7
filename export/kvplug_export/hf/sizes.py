"""The memory and disk that an export needs, estimated before its weights are downloaded."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from kvplug.memory import memory_and_swap_bytes
from kvplug_export.hf.architecture import layer_configs
from kvplug_export.hf.checkpoint import LazyTensor, is_unneeded
from kvplug_export.hf.reference import first_step
from kvplug_export.hf.source import Source
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.replay import rows_per_step
from kvplug_export.verify.sequences import CHUNK, Passage

FLOAT_BYTES = 4
LIBRARIES = 600 * 2**20  # torch, transformers, ONNX Runtime and the chunks in hand
TRACED_LAYER = 6 * 2**20
COPIES = 3  # of a step's attention scores, or of its logits, that exist together


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    memory: int  # that the system cannot take back, unlike the pages of mapped files
    disk: int  # beside the output, at the fullest moment
    download: int

    def __str__(self) -> str:
        download = f", after a download of {_size(self.download)}" if self.download else ""
        return f"about {_size(self.memory)} of memory and {_size(self.disk)} of disk{download}"

    def shortage(self, folder: Path) -> str | None:
        """Return the reason why this machine cannot write the export to `folder`, if there is one."""
        if self.memory > (memory := memory_and_swap_bytes()):
            return (
                f"it needs {self}, but this process may use {_size(memory)} of memory and swap. "
                "Use a larger machine, or raise the container's limit."
            )
        cache = next(path for path in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).parents) if path.exists())
        is_one_disk = cache.stat().st_dev == folder.stat().st_dev
        places = [
            (folder, self.disk + (self.download if is_one_disk else 0), "the output's disk", "write somewhere else"),
            (cache, self.download, f"the disk of {HF_HUB_CACHE}", "set HF_HOME to another folder"),
        ]
        for path, needed, name, alternative in places:
            if needed > (free := shutil.disk_usage(path).free):
                left = _size(free - free % 2**20)
                return f"it needs {self}, but {name} has {left} free. Free some space, or {alternative}."
        return None


def estimate_needs(
    source: Source,
    passages: Sequence[Passage],
    dtype: str,
    quantisation: Quantisation,
) -> Needs:
    config = source.config
    tensors = source.tensors
    weights = [weight for name, weight in source.skeleton.named_parameters() if not is_unneeded(name, config)]
    table_ids = _table_ids(source.skeleton)
    tables = [tuple(weight.shape) for weight in weights if id(weight) in table_ids]
    matrices = [tuple(weight.shape) for weight in weights if weight.ndim > 1 and id(weight) not in table_ids]
    quantiser_memory, quantiser_disk = quantisation.needs(matrices, tables)
    # A quantised matrix or stack is unpacked whole, to a byte for each weight, and packed again.
    is_quantised = any(map(_is_quantised, (tensors or {}).values()))
    unpacked = 2 * max(weight.numel() for weight in weights) if is_quantised else 0
    memory = LIBRARIES + TRACED_LAYER * config.num_hidden_layers
    # Recurrent states have a slot for each passage, and transformers keeps its own for one.
    states = (len(passages) + 1) * FLOAT_BYTES * sum(math.prod(pool.slot_shape) for pool in source.pools)
    memory += max(_step_bytes(config, passages) + states + quantiser_memory, unpacked)

    if tensors:
        width = sum(map(_exported_bytes, tensors.values())) / sum(math.prod(each.shape) for each in tensors.values())
    else:
        width = getattr(config.dtype, "itemsize", FLOAT_BYTES)
    # A float16 export first measures the float32 model, from a file that is gone before its own is written.
    written = sum(weight.numel() for weight in weights) * (min(width, 2) if dtype == "bfloat16" else width)
    return Needs(memory, int(written) + quantiser_disk, source.download_bytes)


def _table_ids(model: Any) -> set[int]:
    """Return the `id` of each embedding's weight, and that of the LM head's."""
    modules = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    return {id(module.weight) for module in (*modules, model.get_output_embeddings()) if module is not None}


def _step_bytes(config: Any, passages: Sequence[Passage]) -> int:
    """Return the size of the largest step of the source: its caches, and its attention scores or its logits."""
    longest = max(len(passage.tokens) for passage in passages)
    # A model with no attention has no such heads. Its scan takes about as much as its heads' attention would.
    layers = layer_configs(config)
    heads = max(getattr(layer, "num_attention_heads", None) or getattr(layer, "num_heads", 1) for layer in layers)
    scores = heads * max(min(first_step(config), longest) ** 2, min(CHUNK, longest) * longest)
    logits = min(rows_per_step(config.vocab_size), longest) * config.vocab_size
    tokens = sum(len(passage.tokens) for passage in passages)
    caches = tokens * config.num_hidden_layers * max(map(_cache_row_size, layers))
    return int(FLOAT_BYTES * (COPIES * max(scores, logits) + caches))


def _cache_row_size(layer: Any) -> int:
    if not hasattr(layer, "num_attention_heads"):
        return 0
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return int(getattr(layer, "kv_lora_rank", None) or 2 * heads * size)


def _is_quantised(tensor: LazyTensor) -> bool:
    return tensor.dtype.is_floating_point and 0 < tensor.stored_bytes < 2 * math.prod(tensor.shape)


def _exported_bytes(tensor: LazyTensor) -> int:
    count = math.prod(tensor.shape)
    if not _is_quantised(tensor):
        return count * min(tensor.dtype.itemsize, FLOAT_BYTES)
    # The stacks are MXFP4, which is held as int8 with a 16-bit scale for each 32.
    return count * 34 // 32 if len(tensor.shape) == 3 else tensor.stored_bytes


def _size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"
