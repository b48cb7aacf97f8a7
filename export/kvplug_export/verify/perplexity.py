"""The text that a quantised model is calibrated on and judged by, and its perplexity on it."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvplug.backends.base import Model
from kvplug.errors import KvplugError
from kvplug.model.folder import Manifest
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_export.verify.reference import log_sum_exp
from kvplug_export.verify.replay import Row, chunked_steps
from kvplug_export.verify.sequences import Passage, tokenize

MOST_CHARACTERS = 2**16
FEWEST_TOKENS = 128
PASSAGE = 512
CHUNK = 128


class Passages(NamedTuple):
    """A text's passages, dealt in turn into two sets, so that a model is not judged on what it was calibrated on."""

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


def check_enough_tokens(tokens: list[int]) -> None:
    if len(tokens) < FEWEST_TOKENS:
        raise KvplugError(f"The text has {len(tokens)} tokens, but must have at least {FEWEST_TOKENS}.")


def cut_into_passages(text: str, folder: Path, manifest: Manifest) -> Passages:
    start, body = (part.tolist() for part in tokenize(text, folder, manifest.vocab_size))
    check_enough_tokens(start + body)
    size = min(min(PASSAGE, manifest.max_context) - len(start), len(body) // 2)
    passages = [start + body[at : at + size] for at in range(0, len(body), size)]
    # Models keep some of their largest values for control tokens, which plain text lacks.
    controls = Tokenizer(folder, {}).encode(" ".join(manifest.special_tokens.values()) + "\n") + manifest.stop_tokens
    extra = [token for token in controls if 0 <= token < manifest.vocab_size] + body[:16]
    return Passages([*passages[::2], extra[:size]], passages[1::2])


class HeldOutRun:
    """Yields a model's logits on the held-out passages. Once it has yielded them all, it has their perplexity."""

    def __init__(self, model: Model, passages: Passages) -> None:
        self._model = model
        self._held_out = passages.held_out
        self._losses: list[float] = []
        self.passages = [Passage(np.array(tokens[:-1]), 0) for tokens in self._held_out]

    def __iter__(self) -> Iterator[Row]:
        runner = self._model.runner(self._model.limits.blocks_for(PASSAGE))
        for index, tokens in enumerate(self._held_out):
            steps = chunked_steps(tokens[:-1], CHUNK, runner.size.num_blocks, runner.block_size, all_logits=True)
            for position, logits in enumerate(chain.from_iterable(map(runner.run, steps))):
                self._losses.append(log_sum_exp(logits) - logits[tokens[position + 1]])
                yield Row(index, position, logits)

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(np.mean(self._losses, dtype=np.float64)))
