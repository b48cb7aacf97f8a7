"""The two runtimes behind one interface. Both decode greedily, and to the full length that is asked for."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from kvplug import LLM
from kvplug.errors import KvplugError
from kvplug.ort.session import plain_errors
from kvplug_bench.model.workloads import Request

PEER = "onnxruntime-genai"


class Engine(Protocol):
    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
        """All of them at once, from an empty cache."""

    def prefilled(self, request: Request) -> Callable[[], Iterator[int]]:
        """Each call streams the answer again, with the prompt in the cache from the second on."""


class Ours:
    def __init__(self, folder: Path, threads: int, draft: str | None = None) -> None:
        self.llm = LLM(folder, threads=threads, draft=draft)

    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
        self.llm.clear_cache()
        batch = self.llm.batch()
        answers: dict[int, list[int]] = {
            batch.add(prompt, max_new_tokens=count, stop_tokens=[]): [] for prompt, count in requests
        }
        while batch:
            for chunk in batch.step():
                answers[chunk.index].append(chunk.token)
        return list(answers.values())

    def prefilled(self, request: Request) -> Callable[[], Iterator[int]]:
        prompt, count = request
        return lambda: (chunk.token for chunk in self.llm.stream([prompt], max_new_tokens=count, stop_tokens=[]))


def genai() -> ModuleType:
    # It would report each model and generation to its maker. The switch is read once, as the library starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime_genai
    except ImportError as error:
        raise KvplugError(f"The peer could not be imported ({error}). Run: pip install {PEER}") from error
    module: ModuleType = onnxruntime_genai
    return module


class Peer:
    def __init__(self, folder: Path, threads: int, vocab_size: int) -> None:
        self._library, self._vocab_size = genai(), vocab_size
        # It must have a stop token, which `min_length` then forbids. The last token is one that is seldom wanted.
        self._padding = last = vocab_size - 1
        session = {"session_options": {"intra_op_num_threads": threads}}
        with plain_errors(f"{PEER} cannot load {folder}"):
            config = self._library.Config(str(folder))
            config.overlay(json.dumps({"model": {"eos_token_id": last, "pad_token_id": last, "decoder": session}}))
            self._model = self._library.Model(config)

    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
        """On the CPU a batch is static: it is padded to its longest prompt, and runs until its longest answer ends."""
        prompts, steps = [prompt for prompt, _ in requests], max(count for _, count in requests)
        generator = self._generator(len(prompts), width := max(map(len, prompts)), steps)
        if all(len(prompt) == width for prompt in prompts):
            generator.append_tokens(np.array(prompts, np.int32))
        else:
            self._append_ragged(generator, prompts, width)
        tokens = np.transpose(list(islice(_steps(generator), steps)))
        return [row[:count].tolist() for row, (_, count) in zip(tokens, requests, strict=True)]

    def prefilled(self, request: Request) -> Callable[[], Iterator[int]]:
        prompt, count = request
        generator = self._generator(1, len(prompt), count + 1)
        generator.append_tokens(np.array(prompt, np.int32))

        def stream() -> Iterator[int]:
            generator.rewind_to(len(prompt) - 1)
            generator.append_tokens(np.array(prompt[-1:], np.int32))
            return (tokens[0] for tokens in islice(_steps(generator), count))

        return stream

    def _generator(self, batch: int, prompt_length: int, steps: int) -> Any:
        length, settings = prompt_length + steps, self._library.GeneratorParams(self._model)
        settings.set_search_options(batch_size=batch, min_length=length, max_length=length, do_sample=False)
        return self._library.Generator(self._model, settings)

    def _append_ragged(self, generator: Any, prompts: list[list[int]], width: int) -> None:
        """A pruned head reads each row's last column, even if that is padding. So last tokens go in as a forced step.

        That is cheaper than the other way to right answers, a head over every position.
        """
        rows = [prompt[:-1] + [self._padding] * (width - len(prompt)) for prompt in prompts]
        generator.append_tokens(np.array(rows, np.int32))
        forced = np.zeros((len(prompts), 1, self._vocab_size), np.float32)
        forced[range(len(prompts)), 0, [prompt[-1] for prompt in prompts]] = 1
        generator.set_logits(forced)
        generator.generate_next_token()


def _steps(generator: Any) -> Iterator[list[int]]:
    while True:
        generator.generate_next_token()
        yield generator.get_next_tokens().tolist()
