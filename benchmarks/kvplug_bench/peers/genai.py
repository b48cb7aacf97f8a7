"""A model from onnxruntime-genai's builder, in that runtime."""

import importlib
import json
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any

import numpy as np

from kvplug.errors import KvplugError
from kvplug.ort.session import translate_errors
from kvplug_bench.model.peer import Answer, Request, Stream

PEER = "onnxruntime-genai"
BATCH_SIZES = (16, 32)  # it takes no more, and smaller ones are slower


def import_genai() -> ModuleType:
    # It would report each model and generation to its maker. The switch is read once, as the library starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module("onnxruntime_genai")
    except ImportError as error:
        raise KvplugError(f"The peer could not be imported ({error}). Run: pip install {PEER}") from error


class Genai:
    """A `Peer`."""

    name = PEER

    def __init__(self, folder: Path, threads: int, vocab_size: int) -> None:
        self._library = import_genai()
        self._vocab_size = vocab_size
        self.weight_bytes = sum(file.stat().st_size for file in folder.glob("*.onnx*"))
        # It must have a stop token, which `min_length` then forbids. The last token is one that is seldom wanted.
        last = vocab_size - 1
        session = {"session_options": {"intra_op_num_threads": threads}}
        with translate_errors(f"{PEER} cannot load {folder}"):
            config = self._library.Config(str(folder))
            config.overlay(json.dumps({"model": {"eos_token_id": last, "pad_token_id": last, "decoder": session}}))
            self._model = self._library.Model(config)

    def ways_to_answer(self, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        plans = static_batches(requests, BATCH_SIZES) if len(requests) > 1 else {"its defaults": [[0]]}
        for name, batches in plans.items():
            yield name, partial(self._answer_in_batches, requests, batches)

    def ways_to_stream(self, request: Request) -> Iterator[tuple[str, Stream]]:
        yield "its defaults", self._prefilled(request)

    def logits(self, tokens: list[int]) -> None:
        """Its LM head reads the last token alone."""

    def _answer_in_batches(self, requests: Sequence[Request], batches: list[list[int]]) -> list[list[int]]:
        answers: dict[int, list[int]] = {}
        for batch in batches:
            answers.update(zip(batch, self._answer([requests[index] for index in batch]), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _answer(self, requests: Sequence[Request]) -> list[list[int]]:
        """Answer the requests as one static batch: padded to the longest prompt, and run to the longest answer."""
        prompts = [request.prompt for request in requests]
        steps = max(request.new_tokens for request in requests)
        width = max(map(len, prompts))
        generator = self._generator(len(prompts), width + steps)
        if all(len(prompt) == width for prompt in prompts):
            generator.append_tokens(np.array(prompts, np.int32))
        else:
            self._append_ragged(generator, prompts, width)
        tokens = np.transpose(list(_steps(generator, steps)))
        return [row[:count].tolist() for row, (_, count) in zip(tokens, requests, strict=True)]

    def _prefilled(self, request: Request) -> Stream:
        """Prefill the prompt, and return a function that streams the answer from it."""
        prompt, count = request
        generator = self._generator(1, len(prompt) + count + 1)
        generator.append_tokens(np.array(prompt, np.int32))

        def stream() -> Iterator[int]:
            generator.rewind_to(len(prompt) - 1)
            generator.append_tokens(np.array(prompt[-1:], np.int32))
            return (tokens[0] for tokens in _steps(generator, count))

        return stream

    def _generator(self, batch: int, length: int) -> Any:
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(batch_size=batch, min_length=length, max_length=length, do_sample=False)
        return self._library.Generator(self._model, settings)

    def _append_ragged(self, generator: Any, prompts: list[list[int]], width: int) -> None:
        """Append prompts of unequal length, with their last tokens as a forced step.

        A pruned LM head reads each row's last column, even if that is padding. The other way to right answers, an LM
        head over every position, costs more.
        """
        rows = [prompt[:-1] + [self._vocab_size - 1] * (width - len(prompt)) for prompt in prompts]
        generator.append_tokens(np.array(rows, np.int32))
        forced = np.zeros((len(prompts), 1, self._vocab_size), np.float32)
        forced[range(len(prompts)), 0, [prompt[-1] for prompt in prompts]] = 1
        generator.set_logits(forced)
        generator.generate_next_token()


def static_batches(requests: Sequence[Request], sizes: tuple[int, ...]) -> dict[str, list[list[int]]]:
    """Return ways to batch the requests' indices with little padding, for a runtime that knows all lengths ahead."""
    middle = median(len(prompt) for prompt, _ in requests)
    by_answer = sorted(range(len(requests)), key=lambda index: requests[index].new_tokens)
    orders = {
        "sorted by the answer's length": by_answer,
        "short prompts apart from long ones": sorted(by_answer, key=lambda index: len(requests[index].prompt) > middle),
    }
    return {
        f"batches of {size}, {name}": [order[start : start + size] for start in range(0, len(order), size)]
        for size in sizes
        for name, order in orders.items()
    }


def _steps(generator: Any, count: int) -> Iterator[list[int]]:
    for _ in range(count):
        generator.generate_next_token()
        yield generator.get_next_tokens().tolist()
