"""What the files beside an ONNX model say: its tokenizer, chat template, stop tokens and context length."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError
from kvplug.folder import CHAT_TEMPLATE, TOKENIZER
from kvplug_export.external_data import check_not_pointer

CONTEXT_FIELDS = ("context_length", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class TextFiles:
    """What a model folder needs in order to read prompts and end answers."""

    files: Mapping[str, str]  # the tokenizer and the chat template, by their names in a model folder
    stop_tokens: list[int]
    special_tokens: Mapping[str, str]

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text, encoding="utf-8")


class Sidecars:
    def __init__(self, folder: Path) -> None:
        # On the hub, the graphs are in `onnx/` and the rest is above it.
        folder = folder.resolve()
        self._folders = [folder, folder.parent] if folder.name == "onnx" else [folder]
        config, genai = self._json("config.json"), _section(self._json("genai_config.json"), "model")
        tokenizer = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        configs = [self._json("generation_config.json"), genai, config, _section(config, "text_config")]

        self.model_type = str(config.get("model_type") or genai.get("type") or "unknown")
        self.max_context: int | None = next(iter(_numbers(configs, CONTEXT_FIELDS, least=1)), None)
        stop_tokens = _numbers(configs, ("eos_token_id",), least=0)
        tokens = {name: _section(tokenizer, name).get("content", token) for name, token in tokenizer.items()}
        special_tokens = {
            name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)
        }
        files: dict[str, str] = {}
        if self._json(TOKENIZER):
            files[TOKENIZER] = self._text(TOKENIZER)
            if template := self._text(CHAT_TEMPLATE) or _default_template(tokenizer.get("chat_template")):
                files[CHAT_TEMPLATE] = template
        self.text = TextFiles(files, stop_tokens, special_tokens)

    def _find(self, name: str) -> Path | None:
        return next((folder / name for folder in self._folders if (folder / name).is_file()), None)

    def _text(self, name: str) -> str:
        if (path := self._find(name)) is None:
            return ""
        check_not_pointer(path)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise KvplugError(f"{path} cannot be read: {error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        if (path := self._find(name)) is None:
            return {}
        try:
            fields = json.loads(self._text(name))
        except ValueError as error:
            raise KvplugError(f"{path} cannot be read: {error}") from None
        if not isinstance(fields, dict):
            raise KvplugError(f"{path} cannot be read: it is not a JSON object.")
        return fields


def _section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := fields.get(name), dict) else {}


def _numbers(configs: list[dict[str, Any]], names: tuple[str, ...], least: int) -> list[int]:
    """The first of these fields that is set: an integer, or a list of them."""
    for config in configs:
        for name in names:
            if (found := config.get(name)) is not None:
                numbers = found if isinstance(found, list) else [found]
                if any(type(number) is not int for number in numbers):
                    raise KvplugError(f"{name} is {found!r} in the files beside the model, but must be an integer.")
                return [number for number in numbers if number >= least]
    return []


def _default_template(templates: Any) -> str:
    if isinstance(templates, list):
        named = (item for item in templates if isinstance(item, dict) and item.get("name") == "default")
        templates = next(named, {}).get("template")
    return templates if isinstance(templates, str) else ""
