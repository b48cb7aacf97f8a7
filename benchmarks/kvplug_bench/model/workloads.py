"""The prompts, all cut from one plain text."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvplug.model.folder import read_manifest
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_bench.model.peer import Request
from kvplug_export.verify.perplexity import read_text
from kvplug_export.verify.sequences import SAMPLE

COPY = "Repeat this text exactly, word for word.\n\n{}"


class Sizes(NamedTuple):
    contexts: tuple[int, int] = (128, 4096)
    decode_steps: int = 32
    prompt: int = 2048
    requests: int = 64
    prompt_lengths: tuple[int, int] = (16, 128)
    answer_lengths: tuple[int, int] = (8, 64)
    prefix: int = 1024
    question: int = 32
    copied: int = 192
    prefills: tuple[int, ...] = (512, 4096)
    judged: tuple[int, int] = (8, 512)  # passages, and the tokens of each

    @property
    def longest(self) -> int:
        return max(self.contexts) + 1 + self.decode_steps


class Workloads:
    def __init__(self, folder: Path) -> None:
        self.tokenizer = Tokenizer(folder, read_manifest(folder).special_tokens)
        self._tokens = self.tokenizer.encode(read_text(SAMPLE))

    def passage(self, length: int, start: int = 0) -> list[int]:
        """Return `length` tokens of the text, which starts again where it ends."""
        return [self._tokens[at % len(self._tokens)] for at in range(start, start + length)]

    def mixed(self, sizes: Sizes) -> list[Request]:
        """Return requests that share no prefix. Lengths are log-uniform, since in traffic short ones are commonest."""
        rng = np.random.default_rng(0)
        prompts, answers = (
            rng.permutation(np.geomspace(*ends, sizes.requests).round().astype(int)).tolist()
            for ends in (sizes.prompt_lengths, sizes.answer_lengths)
        )
        gap = len(self._tokens) // sizes.requests
        return [Request(self.passage(prompts[index], index * gap), answers[index]) for index in range(sizes.requests)]

    def copying(self, length: int) -> Request:
        """Return a request to copy a passage. A model without a chat template is shown the start of the copy."""
        passage = self.passage(length)
        if self.tokenizer.template is None:
            return Request(passage + passage[:8], length)
        message = {"role": "user", "content": COPY.format(self.tokenizer.decode(passage))}
        return Request(self.tokenizer.encode_chat([message]), length)
