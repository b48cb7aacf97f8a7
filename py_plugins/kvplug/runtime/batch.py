"""`kvplug.Batch`: requests that come and go while the caller steps the model."""

import weakref
from collections import Counter, deque
from collections.abc import Iterator
from itertools import count
from typing import Unpack

from kvplug.errors import KvplugError, RequestError
from kvplug.runtime.answer import Answer
from kvplug.runtime.engine import Engine
from kvplug.runtime.prompts import Options, Prompt, PromptReader, Rules
from kvplug.runtime.results import Chunk
from kvplug.runtime.turns import Turns


class Batch:
    """Made by `LLM.batch()`. One thread calls `step`, and any may `add` and `cancel` meanwhile, without waiting."""

    def __init__(self, reader: PromptReader, engine: Engine, turns: Turns) -> None:
        self._reader, self._engine, self._turns = reader, engine, turns
        self._indexes = count()
        self._open: dict[int, dict[int, Answer]] = {}  # by index and sample, until the caller has the last chunk
        self._mail: deque[Chunk | RequestError] = deque()
        weakref.finalize(self, _cancel_all, self._open).atexit = False

    def __len__(self) -> int:
        """The requests that are neither cancelled nor answered in full."""
        return len(self._open)

    def add(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        """The request's index, which counts from 0. The options are those of `LLM.stream`."""
        rules = self._reader.read_options(options)
        if isinstance(prompt, str) and not prompt:  # a template or a start token would hide it
            raise KvplugError("prompt is empty.")
        return self._submit(self._encode("prompt", prompt, rules), rules)

    def step(self) -> list[Chunk]:
        """Run the model once. There may be no chunk, as in the middle of a long prompt, or several for an answer.

        A request that failed raises `RequestError`, once. The others go on at the next call.
        """
        self._turns.take(self._engine.step, unless=lambda: self._mail or not self._open)
        chunks: list[Chunk] = []
        while self._mail and not (chunks and isinstance(self._mail[0], RequestError)):
            item = self._mail.popleft()
            if (answers := self._open.get(item.index)) is None:
                continue
            if isinstance(item, RequestError):
                self.cancel(item.index)
                raise item
            chunks.append(item)
            if item.finish_reason:
                del answers[item.sample]
            if not answers:
                self._open.pop(item.index, None)
        return chunks

    def cancel(self, index: int) -> None:
        """No more of its chunks come. It is harmless if the request has ended."""
        _cancel(self._open.pop(index, {}))

    def _encode(self, name: str, prompt: Prompt, rules: Rules) -> list[int]:
        tokens = self._reader.encode(name, prompt, rules.chat)
        self._engine.check_fits(name, rules.max_cached(tokens))
        return tokens

    def _stream(self, prompts: list[list[int]], rules: Rules) -> Iterator[Chunk]:
        repeats = Counter[tuple[int, ...]]()
        try:
            for prompt in prompts:
                self._submit(prompt, rules, repeats[tuple(prompt)])
                repeats[tuple(prompt)] += rules.samples
            while self:
                yield from self.step()
        finally:
            _cancel_all(self._open)

    def _submit(self, prompt: list[int], rules: Rules, repeats: int = 0) -> int:
        index = next(self._indexes)
        answers = [
            Answer(prompt, rules, self._mail.append, index=index, sample=sample, repeat=repeats + sample)
            for sample in range(rules.samples)
        ]
        self._open[index] = dict(enumerate(answers))
        for answer in answers:
            self._engine.add(answer)
        return index


def _cancel(answers: dict[int, Answer]) -> None:
    """It takes no lock, since the garbage collector may call it in the middle of a step."""
    for answer in list(answers.values()):
        answer.finished = True


def _cancel_all(requests: dict[int, dict[int, Answer]]) -> None:
    while requests:
        _cancel(requests.popitem()[1])
