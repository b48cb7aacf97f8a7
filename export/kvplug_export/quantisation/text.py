"""The text that a quantised model is calibrated on and judged by."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.folder import Manifest
from kvplug.ort.model import OrtModel, OrtPool
from kvplug.runtime.tokenizer import Tokenizer
from kvplug.step import Segment, pack_step

SAMPLE = Path(__file__).with_name("sample.txt")
MOST_CHARACTERS = 2**16
FEWEST_TOKENS = 128
PASSAGE, CHUNK = 512, 128


class Passages(NamedTuple):
    """They alternate in the text, so that the model is judged on some that it was not calibrated on."""

    calibration: list[list[int]]
    held_out: list[list[int]]


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS)
    except OSError as error:
        raise KvplugError(f"The text {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise KvplugError(f"The text {path} is not in UTF-8.") from None


def enough_tokens(tokens: list[int]) -> list[int]:
    if len(tokens) < FEWEST_TOKENS:
        raise KvplugError(f"The text has {len(tokens)} tokens, but must have at least {FEWEST_TOKENS}.")
    return tokens


def cut_into_passages(text: str, folder: Path, manifest: Manifest) -> Passages:
    tokenizer = Tokenizer(folder, manifest.special_tokens)

    def encoded(text: str) -> list[int]:
        return [token for token in tokenizer.encode(text) if token < manifest.vocab_size]

    tokens = enough_tokens(encoded(text))
    # A model that was trained with a token at the start of every text needs it in every passage.
    start = tokens[:1] if tokens[:1] == encoded("")[:1] else []
    body = tokens[len(start) :]
    size = min(min(PASSAGE, manifest.max_context) - len(start), len(body) // 2)
    passages = [start + body[at : at + size] for at in range(0, len(body), size)]
    # Models keep some of their largest values for control tokens, which plain text lacks.
    controls = encoded(" ".join(manifest.special_tokens.values()) + "\n") + manifest.stop_tokens
    extra = [token for token in controls if 0 <= token < manifest.vocab_size] + body[:16]
    return Passages([*passages[::2], extra[:size]], passages[1::2])


def perplexity(model: OrtModel, passages: list[list[int]]) -> float:
    pool, losses = passage_pool(model), []
    for passage in passages:
        targets = iter(passage[1:])
        for logits in run_passage(pool, passage[:-1], all_logits=True):
            shifted = logits - logits.max(axis=1, keepdims=True)
            totals = np.log(np.exp(shifted).sum(axis=1))
            losses += [total - row[next(targets)] for row, total in zip(shifted, totals, strict=True)]
    with np.errstate(over="ignore"):
        return float(np.exp(np.mean(losses, dtype=np.float64)))


def passage_pool(model: OrtModel) -> OrtPool:
    return model.pool(model.limits.blocks_for(PASSAGE))


def run_passage(pool: OrtPool, tokens: list[int], first_position: int = 0, all_logits: bool = False) -> Iterator[Array]:
    """The logits of each chunk."""
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        segment = Segment(chunk, start, range(pool.num_blocks), len(chunk) if all_logits else 1)
        step = pack_step([segment], pool.block_size)
        yield pool.run(step._replace(position_ids=step.position_ids + first_position))
