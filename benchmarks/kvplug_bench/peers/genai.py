"""onnxruntime-genai, the model benchmark's peer. It decodes greedily, to the full length that is asked for."""

import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from kvplug.errors import KvplugError
from kvplug.ort.session import translate_errors
from kvplug_bench.model.workloads import Request

PEER = "onnxruntime-genai"


def import_genai() -> ModuleType:
    # It would report each model and generation to its maker. The switch is read once, as the library starts.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        return importlib.import_module("onnxruntime_genai")
    except ImportError as error:
        raise KvplugError(f"The peer could not be imported ({error}). Run: pip install {PEER}") from error


class Genai:
    def __init__(self, folder: Path, threads: int, vocab_size: int) -> None:
        self._library = import_genai()
        self._vocab_size = vocab_size
        # It must have a stop token, which `min_length` then forbids. The last token is one that is seldom wanted.
        last = vocab_size - 1
        session = {"session_options": {"intra_op_num_threads": threads}}
        with translate_errors(f"{PEER} cannot load {folder}"):
            config = self._library.Config(str(folder))
            config.overlay(json.dumps({"model": {"eos_token_id": last, "pad_token_id": last, "decoder": session}}))
            self._model = self._library.Model(config)

    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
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

    def prefilled(self, request: Request) -> Callable[[], Iterator[int]]:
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


def _steps(generator: Any, count: int) -> Iterator[list[int]]:
    for _ in range(count):
        generator.generate_next_token()
        yield generator.get_next_tokens().tolist()
