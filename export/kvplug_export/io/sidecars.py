"""What the files beside a model's weights say: its tokenizer, chat template, stop tokens and context length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvplug.errors import KvplugError
from kvplug.model.folder import CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER
from kvplug_export.io.checkpoint_files import CheckpointFiles, Fields, integers, section
from kvplug_export.io.generation_config import generation_config_text, read_generation_fields
from kvplug_export.io.stop_tokens import stop_tokens
from kvplug_export.io.tokenizer import TokenizerSpec, read_tokenizer

CONFIG_FILES = ("generation_config.json", "genai_config.json", "config.json")
CONTEXT_FIELDS = ("context_length", "max_position_embeddings", "n_positions")


@dataclass(frozen=True)
class TextFiles:
    """What a model folder needs in order to read prompts and end answers."""

    files: Mapping[str, str]  # the tokenizer, chat template and generation config, by their names in a model folder
    stop_tokens: list[int]
    special_tokens: Mapping[str, str]

    def write(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).write_text(text, encoding="utf-8")


class Sidecars:
    """The files beside an ONNX model."""

    def __init__(self, folder: Path) -> None:
        # On the hub, the graphs are in `onnx/` and the rest is above it.
        folder = folder.resolve()
        files = CheckpointFiles(folder, folder.parent) if folder.name == "onnx" else CheckpointFiles(folder)
        genai = section(files.json("genai_config.json"), "model")
        _refuse_adapters(folder, files, genai)
        configs = read_configs(files)
        self.model_type = str(files.json("config.json").get("model_type") or genai.get("type") or "unknown")
        self.max_context = _max_context(configs)
        self.text = text_files(configs, read_generation_fields(files), read_tokenizer(files))


def read_configs(files: CheckpointFiles) -> list[Fields]:
    """Read the model's configurations, the most specific to generation first."""
    config = files.json("config.json")
    genai = section(files.json("genai_config.json"), "model")
    return [files.json("generation_config.json"), genai, config, section(config, "text_config")]


def text_files(configs: Sequence[Fields], generation: Fields, tokenizer: TokenizerSpec) -> TextFiles:
    texts = {
        TOKENIZER: tokenizer.json,
        CHAT_TEMPLATE: tokenizer.template,
        GENERATION_CONFIG: generation_config_text(generation),
    }
    files = {name: text for name, text in texts.items() if text}
    return TextFiles(files, stop_tokens(configs, tokenizer), tokenizer.special_tokens)


def _refuse_adapters(folder: Path, files: CheckpointFiles, genai: Fields) -> None:
    found = [files.find("adapter_config.json"), *files.matching("*.onnx_adapter")]
    if adapter := next(filter(None, found), section(genai, "decoder").get("adapter_filename")):
        raise KvplugError(
            f"The model in {folder} has an adapter ({adapter}), and adapters are not applied. Merge it into the "
            "weights, or remove it to rewrite the graph as it is."
        )


def _max_context(configs: list[Fields]) -> int | None:
    lengths = (length for config in configs for name in CONTEXT_FIELDS for length in integers(config, name))
    return next((length for length in lengths if length > 0), None)
