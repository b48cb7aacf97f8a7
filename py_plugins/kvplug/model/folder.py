"""A model folder: the files in it, and its manifest."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.model.spec import (
    CACHE_TYPES,
    STEP_INPUTS,
    ModelSpec,
    PoolSpec,
    StateSpec,
    decode_pool_name,
    decode_state_name,
)
from kvplug.ops.schema import ACTIVATION

# Format 2 adds latent caches, the tree mask and LongRoPE. Format 3 adds checksums, and REFERENCE_LOGITS replaces
# SOURCE_LOGITS. A model with experts also has EXPERT_LOGITS. In format 4, weights may be under a Cast or a
# DequantizeLinear, and a model may have pools of recurrent states.
FORMAT_VERSION = 4

MANIFEST = "kvplug.json"
MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
SOURCE_LOGITS = "source_logits.npz"
REFERENCE_LOGITS = "reference_logits.npz"
EXPERT_LOGITS = "expert_logits.npz"
COMPANIONS = (TOKENIZER, CHAT_TEMPLATE, GENERATION_CONFIG, SOURCE_LOGITS, REFERENCE_LOGITS, EXPERT_LOGITS)
EDITABLE = (CHAT_TEMPLATE, GENERATION_CONFIG)  # a change to these is the user's choice, and no damage

CACHE_CHOICES = CACHE_TYPES | {"fp8": CACHE_TYPES["float8_e4m3fn"]}  # what a user may type
MODEL_TYPES = {dtype.name: dtype for dtype in ACTIVATION.dtypes}


@dataclass(frozen=True)
class Manifest:
    """The contents of kvplug.json."""

    model_type: str
    layers: int  # that have a cache or a pool of their own
    heads: int
    vocab_size: int
    max_context: int
    caches: list[StateSpec]
    stop_tokens: list[int]
    # The attributes of each node of ours, in the graph's order, as the export found them.
    node_attributes: list[dict[str, Any]]
    # The chat template's variables, such as bos_token.
    special_tokens: Mapping[str, str]
    # Of the weights and activations. A reader that does not know this field needs only the caches' own types.
    dtype: str = "float32"
    # The optional inputs of a step that the model has.
    optional_inputs: Sequence[str] = ()
    # False after `kvplug rewrite --no-check`. The folder then has no logits of its source.
    checked: bool = True
    # With LongRoPE, a sequence longer than this takes other rotary factors, for all of its tokens. 0: there are none.
    long_rope_after: int = 0
    # What --weights made of them, and the perplexity before it and --kv-cache, and after each.
    weights: str | None = None
    perplexity: Mapping[str, float] = field(default_factory=dict)
    # The KL divergence and top-1 agreement with the model before them, after each, and the weights' bits per weight.
    quantisation_loss: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # The measures by which it passed the check against its source, each with its limit.
    self_check: Sequence[Mapping[str, Any]] = ()
    # Whose logits REFERENCE_LOGITS holds: "source" or "own". None if the folder does not have that file.
    reference: str | None = None
    # The SHA-256 of each other file that kvplug wrote.
    checksums: Mapping[str, str] = field(default_factory=dict)
    # The states of recurrent layers. A model that has them may have no caches.
    pools: Sequence[PoolSpec] = ()

    @cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.caches, self.optional_inputs, self.vocab_size, self.max_context, self.pools)

    @property
    def speculative(self) -> bool:
        return self.spec.speculative

    def with_windows(self, windows: Mapping[str, int]) -> "Manifest":
        """Return the manifest of the model after the window pass, which found these windows by the caches' names."""
        return replace(self, caches=[replace(cache, window=windows.get(cache.name, 0)) for cache in self.caches])

    def with_checksums(self, folder: Path) -> "Manifest":
        return replace(self, checksums={name: checksum(folder / name) for name in _other_files(folder)})

    def write(self, folder: Path) -> None:
        """Write kvplug.json. Call it last: it lists the files beside it, to tell them from those that users add."""
        fields = {"format_version": FORMAT_VERSION, "files": _other_files(folder), **asdict(self)}
        fields["speculative"] = self.speculative
        fields["caches"] = [_state_fields(state) for state in self.caches]
        fields["pools"] = [{"name": pool.name, "slot_shape": pool.slot_shape} for pool in self.pools]
        fields["manifest_checksum"] = _fields_checksum(fields)
        (folder / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def _other_files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.name != MANIFEST)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fields_checksum(fields: Mapping[str, Any]) -> str:
    """Return the SHA-256 of what a manifest says of the model. How an editor saves the file makes no difference."""
    of_model = {
        name: value for name, value in fields.items() if name not in ("files", "checksums", "manifest_checksum")
    }
    return hashlib.sha256(json.dumps(of_model, sort_keys=True).encode()).hexdigest()


def changed_files(folder: Path, manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Return those of the named files that differ from what kvplug wrote, or that it did not write.

    One that is missing is not among them.
    """

    def is_changed(name: str) -> bool:
        if name != MANIFEST:
            return checksum(folder / name) != manifest.checksums.get(name)
        fields = json.loads((folder / name).read_bytes())
        return fields.get("manifest_checksum") not in (None, _fields_checksum(fields))

    return [name for name in names if (folder / name).is_file() and is_changed(name)]


def onnx_file(path: Path) -> Path:
    if not path.is_file():
        raise KvplugError(f"There is no ONNX file at {path}.")
    return path


def is_model_folder(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def written_files(folder: Path) -> set[str]:
    """Return the files that kvplug is known to have put in a folder. Any others are the user's."""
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
            caches=[_read_state(cache) for cache in fields["caches"]],
            stop_tokens=[int(token) for token in fields["stop_tokens"]],
            node_attributes=[dict(node) for node in fields["node_attributes"]],
            special_tokens=dict(fields["special_tokens"]),
            dtype=_type_name("dtype", fields.get("dtype", "float32"), MODEL_TYPES),
            optional_inputs=_optional_inputs(fields),
            checked=_flag(fields, "checked", default=True),
            long_rope_after=_count(fields, "long_rope_after") if fields.get("long_rope_after") else 0,
            weights=fields.get("weights"),
            perplexity={stage: float(value) for stage, value in dict(fields.get("perplexity", {})).items()},
            quantisation_loss=dict(fields.get("quantisation_loss", {})),
            self_check=[dict(measure) for measure in fields.get("self_check", ())],
            reference=fields.get("reference"),
            checksums={_file_name(name): str(value) for name, value in dict(fields.get("checksums", {})).items()},
            pools=tuple(_read_pool(pool) for pool in fields.get("pools", ())),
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


def _optional_inputs(fields: Mapping[str, Any]) -> list[str]:
    names = list(fields.get("optional_inputs", ["tree_mask"] if _flag(fields, "speculative") else []))
    if unknown := set(names) - STEP_INPUTS.keys():
        raise ValueError(f"its model has the input {min(unknown)}, which this release does not know. Upgrade kvplug.")
    return names


def _file_name(name: str) -> str:
    if Path(name).name != name:
        raise ValueError(f"it has a checksum for {name!r}, which is not in the folder.")
    return name


def _type_name(what: str, name: str, known: Mapping[str, object]) -> str:
    if name not in known:
        raise ValueError(f"{what} is {name!r}, but must be one of {', '.join(known)}.")
    return name


def _state_fields(state: StateSpec) -> dict[str, Any]:
    return {"name": state.name, "dtype": state.dtype, "kv_heads": state.kv_heads, "head_size": state.head_size}


def _read_state(fields: Mapping[str, Any]) -> StateSpec:
    dtype = _type_name("a cache's dtype", fields["dtype"], CACHE_TYPES)
    if (place := decode_state_name(fields["name"])) is None:
        raise ValueError(f"{fields['name']!r} is not the name of a cache.")
    return StateSpec(*place, dtype, _count(fields, "kv_heads"), _count(fields, "head_size"))


def _read_pool(fields: Mapping[str, Any]) -> PoolSpec:
    if (place := decode_pool_name(fields["name"])) is None:
        raise ValueError(f"{fields['name']!r} is not the name of a pool of states.")
    shape = tuple(fields["slot_shape"])
    if not shape or any(type(size) is not int or size < 1 for size in shape):
        raise ValueError(f"the slot_shape of {fields['name']} is {list(shape)}, but must be positive integers.")
    kind, layer, index = place
    return PoolSpec(kind, layer, shape, index)
