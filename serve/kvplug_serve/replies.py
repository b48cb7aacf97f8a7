"""Completions and errors in OpenAI's JSON shapes."""

import time
import uuid
from typing import Any

from kvplug.runtime.results import Chunk
from kvplug_serve.protocol import ApiError, CompletionRequest

Json = dict[str, Any]


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else usual
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Reply:
    """Builds a response: either `whole`, or a stream of `opening`, `events` for each list of chunks, and `closing`."""

    def __init__(self, request: CompletionRequest, model: str) -> None:
        self._request = request
        self._samples = request.options["samples"]
        self._choices = range(len(request.prompts) * self._samples)
        self._last_chunks: dict[int, Chunk] = {}  # by choice
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, chunks: list[Chunk]) -> Json:
        texts: list[list[str]] = [[] for _ in self._choices]
        for chunk in chunks:
            texts[self._record(chunk)].append(chunk.text)
        choices = [
            self._choice(index, "".join(texts[index]), self._last_chunks[index].finish_reason, role="assistant")
            for index in self._choices
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        indices = self._choices if self._request.chat else []
        return [self._event(self._choice(index, "", None, role="assistant")) for index in indices]

    def events(self, chunks: list[Chunk]) -> list[Json]:
        return [
            self._event(self._choice(self._record(chunk), chunk.text, chunk.finish_reason))
            for chunk in chunks
            if chunk.text or chunk.finish_reason
        ]

    def closing(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._request.include_usage else []

    def _record(self, chunk: Chunk) -> int:
        """Keep a chunk as the latest of its choice, and return that choice's index."""
        index = chunk.index * self._samples + chunk.sample
        self._last_chunks[index] = chunk
        return index

    def _event(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._request.include_usage else {})

    def _choice(self, index: int, text: str, finish_reason: str | None, **message: str) -> Json:
        key = "delta" if self._request.stream else "message"
        content: Json = {key: message | {"content": text}} if self._request.chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        chunks = self._last_chunks.values()
        # A prompt counts once, however many samples it has.
        first_samples = [chunk.stats for chunk in chunks if chunk.stats and chunk.sample == 0]
        prompt_tokens = sum(stats.prompt_tokens for stats in first_samples)
        new_tokens = sum(chunk.stats.new_tokens for chunk in chunks if chunk.stats)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in first_samples)},
        }
