"""A model folder: the files in it, and its manifest."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.ops.schema import ACTIVATION, CACHE

# Format 2 adds latent caches, the tree mask and LongRoPE. A folder with none of them is written in format 1.
FORMAT_VERSION = 2

MANIFEST = "kvplug.json"
MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
SOURCE_LOGITS = "source_logits.npz"
COMPANIONS = (TOKENIZER, CHAT_TEMPLATE, SOURCE_LOGITS)

# Also in the ONNX file's metadata, for tools that are given that file alone.
MAX_CONTEXT_KEY = "kvplug.max_context"
# In the metadata of a model that `kvplug lower` wrote.
LOWERED_KEY = "kvplug.lowered"
# In the metadata of two nodes of a layer's experts: their first MatMul, and the Gather that picks among their results.
EXPERTS_KEY, FIRST_PRODUCT, PICK = "kvplug.experts", "first_product", "pick"

CACHE_TYPES = {dtype.name: dtype for dtype in CACHE.dtypes}
CACHE_CHOICES = CACHE_TYPES | {"fp8": CACHE_TYPES["float8_e4m3fn"]}  # what a user may type
MODEL_TYPES = {dtype.name: dtype for dtype in ACTIVATION.dtypes}


def cache_output(name: str) -> str:
    return f"{name}.out"


@dataclass(frozen=True)
class CacheInfo:
    """A cache input of the model: `[num_blocks, block_size, kv_heads, head_size]`."""

    name: str
    dtype: str
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Manifest:
    model_type: str
    layers: int
    heads: int
    vocab_size: int
    max_context: int
    caches: list[CacheInfo]
    stop_tokens: list[int]
    # The attributes of each node of ours, in the graph's order, as the export found them.
    node_attributes: list[dict[str, Any]]
    # The chat template's variables, such as bos_token.
    special_tokens: Mapping[str, str]
    # Of the weights and activations. A reader that does not know this field needs only the caches' own types.
    dtype: str = "float32"
    # Whether the model has the input tree_mask.
    speculative: bool = False
    # False after `kvplug rewrite --no-check`. The folder then has no logits of its source.
    checked: bool = True
    # With LongRoPE, a sequence longer than this takes other rotary factors, for all of its tokens. 0: there are none.
    long_rope_after: int = 0
    # What --weights made of them, and the perplexity before it and --kv-cache, and after each.
    weights: str | None = None
    perplexity: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_latent(self) -> bool:
        return any(cache.name.startswith("latent_cache.") for cache in self.caches)

    @property
    def format_version(self) -> int:
        """The oldest that holds it, so that every release that can run the model opens it, and no other."""
        return 2 if self.is_latent or self.speculative or self.long_rope_after else 1

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(cache.kv_heads * cache.head_size * CACHE_TYPES[cache.dtype].itemsize for cache in self.caches)

    def write(self, folder: Path) -> None:
        """Call it last: it notes the files beside it, which tells them from those that the user adds."""
        files = sorted(path.name for path in folder.iterdir())
        fields = {"format_version": self.format_version, "files": files, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def onnx_file(path: Path) -> Path:
    if not path.is_file():
        raise KvplugError(f"There is no ONNX file at {path}.")
    return path


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def written_files(folder: Path) -> set[str]:
    """The files that kvplug is known to have put in a folder. Any others are the user's."""
    try:
        return {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
    except (OSError, KeyError, TypeError, ValueError):
        return set()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not is_model_folder(folder):
        raise KvplugError(f"{folder} is not a model folder: it has no {MANIFEST}. Make one with `kvplug export`.")
    try:
        fields = json.loads(path.read_bytes())
        version = _count(fields, "format_version")
        if version > FORMAT_VERSION:
            raise KvplugError(
                f"{folder} is in format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade kvplug."
            )
        return Manifest(
            model_type=str(fields["model_type"]),
            **{name: _count(fields, name) for name in ("layers", "heads", "vocab_size", "max_context")},
            caches=[_cache_info(cache) for cache in fields["caches"]],
            stop_tokens=[int(token) for token in fields["stop_tokens"]],
            node_attributes=[dict(node) for node in fields["node_attributes"]],
            special_tokens=dict(fields["special_tokens"]),
            dtype=_type_name("dtype", fields.get("dtype", "float32"), MODEL_TYPES),
            speculative=_flag(fields, "speculative"),
            checked=_flag(fields, "checked", default=True),
            long_rope_after=_count(fields, "long_rope_after") if fields.get("long_rope_after") else 0,
            weights=fields.get("weights"),
            perplexity=dict(fields.get("perplexity", {})),
        )
    except KeyError as error:
        raise KvplugError(f"{path} is damaged: it has no {error}. Export the model again.") from None
    except (OSError, TypeError, ValueError) as error:
        raise KvplugError(f"{path} cannot be read: {error}") from None


def _count(fields: Mapping[str, Any], name: str) -> int:
    if type(value := fields[name]) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}, but must be a positive integer.")
    return value


def _flag(fields: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if type(value := fields.get(name, default)) is not bool:
        raise ValueError(f"{name} is {value!r}, but must be true or false.")
    return value


def _type_name(what: str, name: str, known: Mapping[str, object]) -> str:
    if name not in known:
        raise ValueError(f"{what} is {name!r}, but must be one of {', '.join(known)}.")
    return name


def _cache_info(fields: Mapping[str, Any]) -> CacheInfo:
    dtype = _type_name("a cache's dtype", fields["dtype"], CACHE_TYPES)
    return CacheInfo(str(fields["name"]), dtype, _count(fields, "kv_heads"), _count(fields, "head_size"))
