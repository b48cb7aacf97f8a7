"""Log-probabilities in the shapes of OpenAI's two routes."""

import math
from itertools import accumulate

from kvplug.runtime.results import Logprob
from kvplug_serve.protocol import Delta, Json

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
MAX_HELD = 1 << 20  # the logprobs that one request may keep in memory, alternatives included


def count_logprobs(deltas: list[Delta]) -> int:
    return sum(1 + len(logprob.top) for delta in deltas for logprob in delta.logprobs)


def for_chat(logprobs: list[Logprob]) -> Json:
    content = [_entry(logprob) | {"top_logprobs": [_entry(other) for other in logprob.top]} for logprob in logprobs]
    return {"content": content, "refusal": None}


def for_completions(logprobs: list[Logprob], offset: int) -> Json:
    """Return the shape of the older route. The first of these tokens starts at character `offset`."""
    return {
        "tokens": [_name(logprob) for logprob in logprobs],
        "token_logprobs": [_value(logprob) for logprob in logprobs],
        "top_logprobs": [_alternatives(logprob) for logprob in logprobs],
        "text_offset": list(accumulate(map(characters, logprobs), initial=offset))[:-1],
    }


def characters(logprob: Logprob) -> int:
    """Count the characters that start in a token: its bytes that do not continue one."""
    return sum(byte & 0xC0 != 0x80 for byte in logprob.bytes)


def _entry(logprob: Logprob) -> Json:
    return {"token": _name(logprob), "logprob": _value(logprob), "bytes": list(logprob.bytes)}


def _alternatives(logprob: Logprob) -> Json | None:
    """Return the likeliest tokens and the token itself. Of tokens with the same text, the likeliest counts."""
    if math.isnan(logprob.logprob):
        return None
    found: Json = {}
    for other in (*logprob.top, logprob):
        found.setdefault(_name(other), _value(other))
    return found


def _name(logprob: Logprob) -> str:
    try:
        return logprob.bytes.decode() or f"token_id:{logprob.token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.bytes)


def _value(logprob: Logprob) -> float | None:
    return None if math.isnan(logprob.logprob) else max(float(logprob.logprob), LOWEST)
