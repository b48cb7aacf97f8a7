"""An OpenVINO model in OpenVINO GenAI's continuous batching."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug.ort.session import translate_errors
from kvplug_bench.model.peer import Answer, Request, Stream

PACKAGE = "openvino-genai"
IR_FILE = "openvino_model.xml"
# By default it has an 8-bit cache, and computes in bfloat16 where the CPU can.
SETTINGS = {
    "its defaults": {},
    "float32, which lets it round activations to 8 bits": {"INFERENCE_PRECISION_HINT": "f32"},
    "a 16-bit cache": {"KV_CACHE_PRECISION": "bf16"},
}
BATCHED_TOKENS = 1024
BLOCK_SIZE = 32  # of its cache, on a CPU


def import_openvino(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # Without --no-deps it would bring a package that reports its use.
        remedy = f"pip install --no-deps {PACKAGE} openvino openvino-tokenizers, in versions that match"
        raise KvplugError(f"OpenVINO could not be imported ({error}). Run: {remedy}") from error


class OpenVino:
    """A `Peer`."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.name = f"OpenVINO, {folder.resolve().name}"
        self.weight_bytes = (folder / IR_FILE).with_suffix(".bin").stat().st_size
        self._openvino = import_openvino("openvino")
        self._genai = import_openvino("openvino_genai")
        self._folder = folder
        # It would otherwise leave out every virtual core that it takes for a hyper-thread.
        self._threads = {"INFERENCE_NUM_THREADS": threads, "ENABLE_HYPER_THREADING": True}
        self._ids = count()
        self._stateful: Any = None

    def ways_to_answer(self, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        for name, properties in SETTINGS.items():
            pipeline = self._pipeline(requests, properties, prefix_caching=False)
            self._answer(pipeline, [Request(requests[0].prompt[:BLOCK_SIZE], 2)])  # it compiles kernels as it goes
            yield name, partial(self._answer, pipeline, requests)

    def ways_to_stream(self, request: Request) -> Iterator[tuple[str, Stream]]:
        for name, properties in SETTINGS.items():
            pipeline = self._pipeline([request], properties, prefix_caching=True)
            self._answer(pipeline, [request])
            yield name, partial(self._stream, pipeline, request)

    def logits(self, tokens: list[int]) -> Array:
        """The pipeline gives no logits, so these come from the same file run as a plain model."""
        if self._stateful is None:
            self._stateful = self._openvino.Core().compile_model(self._folder / IR_FILE, "CPU", self._threads)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return np.array(self._stateful.create_infer_request().infer(inputs)["logits"][0])

    def _pipeline(self, requests: Sequence[Request], properties: dict[str, str], prefix_caching: bool) -> Any:
        scheduler = self._genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = BATCHED_TOKENS
        scheduler.num_kv_blocks = sum((len(prompt) + new_tokens) // BLOCK_SIZE + 4 for prompt, new_tokens in requests)
        scheduler.enable_prefix_caching = prefix_caching
        with translate_errors(f"OpenVINO cannot load {self._folder}"):
            return self._genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", self._threads | properties)

    def _add(self, pipeline: Any, request: Request) -> Any:
        config = self._genai.GenerationConfig(max_new_tokens=request.new_tokens, ignore_eos=True)
        return pipeline.add_request(next(self._ids), self._openvino.Tensor(np.array([request.prompt])), config)

    def _answer(self, pipeline: Any, requests: Sequence[Request]) -> list[list[int]]:
        handles = [self._add(pipeline, request) for request in requests]
        while pipeline.has_non_finished_requests():
            pipeline.step()
        return [handle.read_all()[0].generated_ids for handle in handles]

    def _stream(self, pipeline: Any, request: Request) -> Iterator[int]:
        handle = self._add(pipeline, request)
        while pipeline.has_non_finished_requests():
            pipeline.step()
            while handle.can_read():
                yield from (token for output in handle.read().values() for token in output.generated_ids)
