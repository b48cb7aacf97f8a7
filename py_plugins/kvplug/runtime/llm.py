"""`kvplug.LLM`: prompts in, text out."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Unpack

from kvplug.errors import InputError, KvplugError
from kvplug.runtime.batch import Batch
from kvplug.runtime.cache.sizing import SNAPSHOT_MIB
from kvplug.runtime.inputs import Prompt, as_list
from kvplug.runtime.loading import load_engine
from kvplug.runtime.results import Chunk, Completion, joined
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug.runtime.shared_engine import SharedEngine
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS, LOOKUP

# By process id, since a lock that a child inherits may be held for ever.
_reload_locks: dict[int, Lock] = {}


class LLM:
    """Generates text with a model folder. All calls, in any threads, share its steps and its prefix cache."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        backend: str = "cpu",
        cache_tokens: int | None = None,
        draft: str | os.PathLike[str] | None = None,
        draft_tokens: int = DEFAULT_DRAFTS,
        snapshot_mib: int = SNAPSHOT_MIB,
    ) -> None:
        """Load the model.

        Args:
            backend: "cpu" or "cuda" for ONNX Runtime, or "trt" for the engine that `kvplug build` made.
            cache_tokens: The size of the KV cache. None: it grows with the requests.
            draft: For speculative decoding: "lookup", or the folder of a smaller model with the same tokenizer.
            draft_tokens: The most draft tokens for one sequence in one step.
            snapshot_mib: For a model with recurrent layers: the most memory that their states take in the prefix cache.
        """
        load = partial(
            load_engine,
            threads=threads,
            backend=backend,
            cache_tokens=cache_tokens,
            draft_tokens=draft_tokens,
            snapshot_mib=snapshot_mib,
        )
        engine, self._inputs = load(Path(model), draft)
        self._shared = SharedEngine(engine)
        self._backend = backend
        # A forked child may have another working directory.
        if draft is not None and draft != LOOKUP:
            draft = Path(draft).absolute()
        self._reload = partial(load, Path(model).absolute(), draft)

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """Return a completion for each sample of each prompt, in their order. The arguments are those of `stream`."""
        by_sequence: dict[tuple[int, int], list[Chunk]] = {}
        for chunk in self.stream(prompts, params, **options):
            by_sequence.setdefault((chunk.index, chunk.sample), []).append(chunk)
        return [joined(chunks) for _, chunks in sorted(by_sequence.items())]

    def stream(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | None = None, **options: Unpack[Options]
    ) -> Iterator[Chunk]:
        """Yield tokens as they are made, with different sequences interleaved. Bad input raises at the call.

        Args:
            prompts: Each is a string, a list of `{"role": ..., "content": ...}` messages, or a list of token ids.
            params: How to generate. By default, up to 256 tokens, greedily.
            options: Any fields of `SamplingParams`. They replace those of `params`.
        """
        batch = self.batch()
        params = self._inputs.read_options(options, params)
        encoded = []
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else as_list("prompts", prompts)):
            try:
                encoded.append(self._inputs.encode(prompt, params))
            except InputError as error:
                error.index = index if error.name == "prompt" else None
                raise
        return batch._stream(self._inputs.make_sequences(encoded, params))

    def batch(self) -> Batch:
        """Return an empty batch, for a loop of your own that adds requests, steps and cancels."""
        self._reload_if_forked()
        return Batch(self._shared, self._inputs)

    def clear_cache(self) -> None:
        """Forget the prefixes that no running request uses."""
        self._reload_if_forked()
        self._shared.in_turn(self._shared.engine.clear_cache)

    def _reload_if_forked(self) -> None:
        """Load the model again in a forked child, which has none of the threads and may have half of a step."""
        if not self._shared.is_inherited:
            return
        if self._backend != "cpu":
            raise KvplugError("CUDA does not survive a fork. Start the process with multiprocessing's 'spawn' method.")
        with _reload_locks.setdefault(os.getpid(), Lock()):
            if self._shared.is_inherited:
                engine, inputs = self._reload()
                if inputs.manifest != self._inputs.manifest:
                    raise KvplugError(
                        f"{inputs.folder} has changed since it was loaded. Make a new LLM after the fork."
                    )
                self._shared = SharedEngine(engine)
