"""Completions and errors in OpenAI's JSON shapes."""

import json
import secrets
import string
import time
import uuid

from kvplug.runtime.results import Stats
from kvplug_serve import logprobs
from kvplug_serve.protocol import ApiError, CallDelta, CompletionRequest, Delta, Json

CALL_ID_LENGTH = 9  # some chat templates refuse any id but one of nine letters and digits


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else usual
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class Reply:
    """Builds a response: `collect` and then `whole`, or a stream of `opening`, `events` and `closing`."""

    def __init__(self, request: CompletionRequest, model: str) -> None:
        self._request = request
        self._wholes = [Delta(choice) for choice in range(len(request.prompts) * request.samples)]
        self._stats: dict[int, Stats] = {}  # of the finished choices
        self._offsets = [0] * len(self._wholes)  # where each choice's next token starts in its text
        self.collected_logprobs = 0
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if request.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if request.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def collect(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._wholes[delta.choice].extend(delta)
        self.collected_logprobs += logprobs.count_logprobs(deltas)
        if self.collected_logprobs > logprobs.MAX_HELD:
            problem = f"The answer has over {logprobs.MAX_HELD} logprobs, with their alternatives."
            raise ApiError(400, f"{problem} Stream it, or ask for fewer.", "logprobs")

    def whole(self) -> bytes:
        """Return the JSON. Each choice is written by itself, since `json.dumps` holds the GIL."""
        choices = ", ".join(json.dumps(self._choice(delta)) for delta in self._wholes)
        others = json.dumps(self._head | {"usage": self._usage()})
        return f'{others.removesuffix("}")}, "choices": [{choices}]}}'.encode()

    def opening(self) -> list[Json]:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._event({"index": index} | choice) for index in range(len(self._wholes)) if self._request.chat]

    def events(self, deltas: list[Delta]) -> list[Json]:
        return [
            self._event(self._choice(delta))
            for delta in deltas
            if delta.text or delta.reasoning or delta.calls or delta.logprobs or delta.finish_reason
        ]

    def closing(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._request.include_usage else []

    def _event(self, choice: Json) -> Json:
        return self._head | {"choices": [choice]} | ({"usage": None} if self._request.include_usage else {})

    def _choice(self, delta: Delta) -> Json:
        if delta.stats:
            self._stats[delta.choice] = delta.stats
        key = "delta" if self._request.stream else "message"
        content: Json = {key: self._message(delta)} if self._request.chat else {"text": delta.text}
        return {
            "index": delta.choice,
            **content,
            "logprobs": self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _message(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text or (None if delta.calls else "")}
        if not self._request.stream:
            message["role"] = "assistant"
        if delta.reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning  # clients know one or the other
        if delta.calls:
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        return message

    def _call(self, call: CallDelta) -> Json:
        place = {"index": call.index} if self._request.stream else {}
        if call.name is None:
            return place | {"function": {"arguments": call.arguments}}
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
        return place | {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, delta: Delta) -> Json | None:
        if "logprobs" not in self._request.options:
            return None
        if self._request.chat:
            return logprobs.for_chat(delta.logprobs)
        offset = self._offsets[delta.choice]
        self._offsets[delta.choice] += sum(map(logprobs.characters, delta.logprobs))
        return logprobs.for_completions(delta.logprobs, offset)

    def _usage(self) -> Json:
        # A prompt counts once, however many samples it has.
        first_samples = [stats for choice, stats in self._stats.items() if choice % self._request.samples == 0]
        prompt_tokens = sum(stats.prompt_tokens for stats in first_samples)
        new_tokens = sum(stats.new_tokens for stats in self._stats.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in first_samples)},
        }
