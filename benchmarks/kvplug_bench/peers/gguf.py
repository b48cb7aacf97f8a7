"""A GGUF model in llama.cpp. Python only fills each batch and takes the argmax, as llama.cpp's own server would."""

import importlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType

import numpy as np

from kvplug.dtypes import Array
from kvplug.errors import KvplugError
from kvplug_bench.model.peer import Answer, Request, Stream

PACKAGE = "llama-cpp-python"
BATCH = 2048  # llama.cpp's default
FLASH_ATTENTION = {"flash attention": True, "no flash attention": False}
UNIFIED_CACHE = {"one cache": True, "a cache for each sequence": False}

Entry = tuple[int, int, int, bool]  # a token, its position, its sequence, and whether its logits are wanted


def import_llama() -> ModuleType:
    try:
        library = importlib.import_module("llama_cpp")
    except ImportError as error:
        raise KvplugError(f"llama.cpp could not be imported ({error}). Run: pip install {PACKAGE}") from error
    logging.getLogger(PACKAGE).setLevel(logging.CRITICAL + 1)
    library.llama_backend_init()
    return library


class Gguf:
    """A `Peer`."""

    def __init__(self, file: Path, threads: int, vocab_size: int) -> None:
        self.name = f"llama.cpp, {file.stem}"
        self.weight_bytes = file.stat().st_size
        self.library = llama = import_llama()
        self.threads = threads
        self.vocab_size = vocab_size
        self.model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        if not self.model:
            raise KvplugError(f"llama.cpp cannot load {file}.")
        weakref.finalize(self, llama.llama_model_free, self.model)
        if (found := llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))) != vocab_size:
            raise KvplugError(f"{file} has {found} tokens in its vocabulary, but the model folder has {vocab_size}.")

    def ways_to_answer(self, requests: Sequence[Request]) -> Iterator[tuple[str, Answer]]:
        lengths = [len(prompt) + count for prompt, count in requests]
        for attention, cache in product(FLASH_ATTENTION, list(UNIFIED_CACHE)[: len(requests)]):
            context = Context(self, lengths, FLASH_ATTENTION[attention], UNIFIED_CACHE[cache])
            yield attention if len(requests) == 1 else f"{attention}, {cache}", partial(context.answer, requests)

    def ways_to_stream(self, request: Request) -> Iterator[tuple[str, Stream]]:
        for attention, flash in FLASH_ATTENTION.items():
            context = Context(self, [len(request.prompt) + request.new_tokens], flash)
            context.answer([Request(request.prompt, 1)])
            yield attention, partial(context.stream, request)

    def logits(self, tokens: list[int]) -> Array:
        context = Context(self, [len(tokens)])
        return context.decode([(token, position, 0, True) for position, token in enumerate(tokens)]).copy()


class Context:
    """A cache for sequences of the given lengths."""

    def __init__(self, peer: Gguf, lengths: Sequence[int], flash: bool = True, unified: bool = True) -> None:
        self._peer = peer
        self._library = llama = peer.library
        params = llama.llama_context_default_params()
        params.n_ctx = sum(lengths) if unified else max(lengths) * len(lengths)
        params.n_seq_max = len(lengths)
        params.n_batch = BATCH
        params.n_threads = params.n_threads_batch = peer.threads
        params.flash_attn_type = int(flash)
        params.kv_unified = unified
        self._context = llama.llama_init_from_model(peer.model, params)
        if not self._context:
            raise KvplugError(f"llama.cpp cannot make a cache of {params.n_ctx} tokens.")
        weakref.finalize(self, llama.llama_free, self._context)
        self._memory = llama.llama_get_memory(self._context)
        self._room = llama.llama_n_batch(self._context)
        self._batch = llama.llama_batch_init(self._room, 0, 1)
        weakref.finalize(self, llama.llama_batch_free, self._batch)

    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
        """Batch continuously: a step takes the next tokens of every unfinished sequence, while there is room."""
        self._library.llama_memory_clear(self._memory, False)
        sequences = [list(prompt) for prompt, _ in requests]
        cached = dict.fromkeys(range(len(requests)), 0)
        while cached:
            entries: list[Entry] = []
            for index, start in cached.items():
                tokens = sequences[index]
                cached[index] = min(len(tokens), start + self._room - len(entries))
                entries += [(tokens[at], at, index, at == len(tokens) - 1) for at in range(start, cached[index])]
            sampled = [index for _, _, index, wants_logits in entries if wants_logits]
            for index, token in zip(sampled, self.decode(entries).argmax(axis=1).tolist(), strict=True):
                sequences[index].append(token)
                if len(sequences[index]) == len(requests[index].prompt) + requests[index].new_tokens:
                    self._library.llama_memory_seq_rm(self._memory, index, -1, -1)
                    del cached[index]
        return [tokens[len(prompt) :] for tokens, (prompt, _) in zip(sequences, requests, strict=True)]

    def stream(self, request: Request) -> Iterator[int]:
        """Yield the answer to a prompt that is in the cache."""
        start = len(request.prompt) - 1
        self._library.llama_memory_seq_rm(self._memory, 0, start, -1)
        token = request.prompt[-1]
        for position in range(start, start + request.new_tokens):
            token = int(self.decode([(token, position, 0, True)]).argmax())
            yield token

    def decode(self, entries: Sequence[Entry]) -> Array:
        """Run one step, and return the logits that were wanted. The next step overwrites them."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, (token, position, sequence, wants_logits) in enumerate(entries):
            batch.token[at] = token
            batch.pos[at] = position
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = sequence
            batch.logits[at] = wants_logits
        if status := self._library.llama_decode(self._context, batch):
            raise KvplugError(f"llama.cpp's step failed with status {status}.")
        shape = sum(wants_logits for *_, wants_logits in entries), self._peer.vocab_size
        return np.ctypeslib.as_array(self._library.llama_get_logits(self._context), shape)
