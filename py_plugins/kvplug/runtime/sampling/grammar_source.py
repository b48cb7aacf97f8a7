"""Turning a JSON schema, a regular expression or a grammar into text that llguidance is known to compile safely."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kvplug.errors import InputError, KvplugError
from kvplug.runtime.sampling import grammar_trial

MAX_CHARACTERS = 1 << 17
MAX_DEPTH = 64  # of a schema's objects and arrays
MAX_ERROR_CHARACTERS = 400
APPENDIX = re.compile(r"\n(?:<| *\d+ \| )")
# With free whitespace, a model can go on writing it for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def grammar_text(name: str, source: Any) -> str:
    """Return the field `name` of `SamplingParams` in llguidance's own JSON form, which a `grammar` may have already."""
    if name == "json_schema":
        schema = json.loads(checked_text(name, source))
        if not (isinstance(schema, dict) and isinstance(layout := schema.get("x-guidance", {}), dict)):
            raise InputError(name, 'must be a JSON object, as must its "x-guidance" if it has one.')
        return _after_trial(name, name, json.dumps(schema | {"x-guidance": JSON_LAYOUT | layout}))
    is_json = name == "grammar" and source.lstrip().startswith("{")
    return _after_trial(name, "llguidance" if is_json else name, checked_text(name, source, is_json))


def checked_text(name: str, source: Mapping[str, Any] | str, is_json: bool = True) -> str:
    """Return a schema or a grammar as text. If it is too large or too deep, raise an `InputError` about `name`."""
    try:
        if not isinstance(source, str):
            _check_depth(name, source)
            source = json.dumps(source, ensure_ascii=False, allow_nan=False, default=dict)
        if len(source) > MAX_CHARACTERS:
            raise InputError(name, f"is too large: it has {len(source):,} characters, and may have {MAX_CHARACTERS:,}.")
        if is_json:
            _check_depth(name, json.loads(source))
    except RecursionError:
        raise _too_deep(name) from None
    except (TypeError, ValueError) as error:
        raise InputError(name, f"is not JSON: {error}.") from None
    return source


def brief(error: str) -> str:
    """Return a message of llguidance's on one line, without the source or the parser's state that may follow it."""
    message = " ".join(APPENDIX.split(error)[0].split()).replace("NoExtensionBias", "no text can follow it")
    if len(message) <= MAX_ERROR_CHARACTERS:
        return message
    return f"{message[: MAX_ERROR_CHARACTERS // 2]} ... {message[-MAX_ERROR_CHARACTERS // 2 :]}"


@lru_cache(maxsize=128)
def _after_trial(name: str, source_format: str, source: str) -> str:
    """Compile the source in a process of its own, and return its grammar."""
    trial = subprocess.run(
        [sys.executable, "-S", "-P", grammar_trial.__file__],
        input=json.dumps([source_format, source]).encode(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS) or b"overflowed its stack" in trial.stderr:
        raise InputError(name, "is too deep: its references, rules or properties form too long a chain.")
    if -trial.returncode in (signal.SIGKILL, signal.SIGXCPU, signal.SIGABRT):
        limits = f"{grammar_trial.CPU_SECONDS} s or {grammar_trial.MEMORY_BYTES >> 30} GiB"
        raise InputError(name, f"is too large: compiling it takes over {limits}.")
    if trial.returncode or not trial.stdout:
        cause = brief(trial.stderr.decode(errors="replace"))
        raise KvplugError(f"The process that checks {name} failed with status {trial.returncode}. {cause}")
    result = json.loads(trial.stdout)
    if "error" in result:
        raise InputError(name, f"cannot be used: {brief(result['error'])}")
    return str(result["grammar"])


def _check_depth(name: str, schema: object) -> None:
    level = [schema]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            if isinstance(value, Mapping | list | tuple):
                count += len(value)
                if count > MAX_CHARACTERS:
                    raise InputError(name, f"is too large: it may have {MAX_CHARACTERS:,} characters.")
                inner += value.values() if isinstance(value, Mapping) else value
        if not inner:
            return
        level = inner
    raise _too_deep(name)


def _too_deep(name: str) -> InputError:
    return InputError(name, f"is too deep: it may nest {MAX_DEPTH} objects and arrays.")
