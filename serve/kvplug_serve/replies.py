"""Answers and errors in OpenAI's shapes."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

from kvplug_serve.jobs import ApiError, Piece
from kvplug_serve.parsing import Call

Json = dict[str, Any]


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Reply:
    """Either `whole`, or as a stream: `opening`, `events` for each lot of pieces, and `closing`."""

    def __init__(self, call: Call, model: str) -> None:
        self._call, self._count = call, len(call.job.prompts) * call.job.samples
        self._ends: dict[int, Piece] = {}
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, pieces: Iterable[Piece]) -> Json:
        texts: list[list[str]] = [[] for _ in range(self._count)]
        for piece in pieces:
            texts[piece.choice].append(piece.text)
            self._note(piece)
        choices = [
            self._choice(index, text, self._ends[index].finish_reason, role="assistant")
            for index, text in enumerate(map("".join, texts))
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        indices = range(self._count) if self._call.chat else []
        return [self._event(self._choice(index, "", None, role="assistant")) for index in indices]

    def events(self, pieces: Iterable[Piece]) -> list[Json]:
        events = []
        for piece in pieces:
            self._note(piece)
            if piece.text or piece.finish_reason:
                events.append(self._event(self._choice(piece.choice, piece.text, piece.finish_reason)))
        return events

    def closing(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._call.include_usage else []

    def _note(self, piece: Piece) -> None:
        if piece.finish_reason:
            self._ends[piece.choice] = piece

    def _event(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._call.include_usage else {})

    def _choice(self, index: int, text: str, finish_reason: str | None, **message: str) -> Json:
        key = "delta" if self._call.stream else "message"
        content: Json = {key: message | {"content": text}} if self._call.chat else {"text": text}
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        ends = self._ends.values()
        prompt, new = sum(end.prompt_tokens for end in ends), sum(end.new_tokens for end in ends)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(end.cached_tokens for end in ends)},
        }
