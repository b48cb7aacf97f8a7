"""The token sequences on which a model is checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvplug.dtypes import Array
from kvplug.model.folder import TOKENIZER
from kvplug.runtime.text.tokenizer import Tokenizer

SAMPLE = Path(__file__).with_name("sample.txt")
CHUNK = 512  # tokens in a chunk of a long prefill
TAIL = 320  # logits are compared at each sequence's last positions
SHORT_LENGTHS = (160, 20)
FEWEST_DISTINCT_TOKENS = 32


class Passage(NamedTuple):
    tokens: Array
    first: int  # logits are compared from this position on

    @property
    def rows(self) -> int:
        return len(self.tokens) - self.first


class Corpus(NamedTuple):
    """Tokens to cut passages from."""

    start: Array  # what the tokenizer puts before every text, and a trained model therefore needs
    body: Array

    def cut(self, offset: int, length: int) -> Array:
        """Return `length` tokens. The body starts again where it ends."""
        body = self.body.take(np.arange(offset, offset + length), mode="wrap")
        return np.concatenate([self.start, body])[:length]


def tokenize(text: str, folder: Path, vocab_size: int) -> Corpus:
    """Encode a text with the folder's tokenizer, leaving out tokens that the model lacks."""
    tokenizer = Tokenizer(folder, {})
    tokens = np.array([token for token in tokenizer.encode(text) if token < vocab_size], np.int64)
    has_start = len(tokens) > 0 and tokenizer.encode("")[:1] == [tokens[0]]
    return Corpus(*np.split(tokens, [int(has_start)]))


def sample_corpus(folder: Path, vocab_size: int) -> Corpus:
    """Return the sample text's tokens, or random ones if the folder has no tokenizer that can spell it.

    Random tokens make a trained model unstable: at some positions, any rounding changes its logits altogether.
    """
    if (folder / TOKENIZER).exists():
        corpus = tokenize(SAMPLE.read_text(encoding="utf-8"), folder, vocab_size)
        if len(np.unique(corpus.body)) >= FEWEST_DISTINCT_TOKENS:
            return corpus
    return random_corpus(vocab_size)


def random_corpus(vocab_size: int) -> Corpus:
    return Corpus(np.zeros(0, np.int64), np.random.default_rng(0).integers(vocab_size, size=2**14))


def check_passages(corpus: Corpus, max_context: int, window: int = 0, long_rope_after: int = 0) -> Sequence[Passage]:
    """Cut three passages, of which the first reaches past the window, LongRoPE's switch and one chunk.

    A model that ignores its window is right until there, and so is one that takes a token's row for its position.
    """
    passages = []
    offset = 0
    for wanted in (max(window, long_rope_after, CHUNK) + 100, *SHORT_LENGTHS):
        length = min(wanted, max_context)
        # A long sequence's first step must pass the switch, and an engine could not return so many rows for it.
        earliest = long_rope_after if length > long_rope_after else 0
        passages.append(Passage(corpus.cut(offset, length), max(length - TAIL, earliest)))
        offset += length
    return passages
