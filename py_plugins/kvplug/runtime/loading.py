"""Loading a model folder, and its drafter, into an engine."""

import os
from numbers import Integral
from pathlib import Path

from kvplug.backends.registry import open_model
from kvplug.errors import KvplugError, check_number
from kvplug.model.folder import TOKENIZER, is_model_folder
from kvplug.runtime.cache.sizing import SNAPSHOT_MIB
from kvplug.runtime.engine import Engine
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.speculative.draft_model import DraftModel
from kvplug.runtime.speculative.drafts import DEFAULT_DRAFTS, LOOKUP, MAX_DRAFTS, Drafter
from kvplug.runtime.speculative.lookup import PromptLookup
from kvplug.runtime.text.tokenizer import Tokenizer


def load_engine(
    folder: Path,
    draft: str | os.PathLike[str] | None = None,
    *,
    threads: int | None = None,
    backend: str = "cpu",
    cache_tokens: int | None = None,
    draft_tokens: int = DEFAULT_DRAFTS,
    snapshot_mib: int = SNAPSHOT_MIB,
) -> tuple[Engine, InputProcessor]:
    """Return the folder's engine, and what makes sequences for it. The arguments are those of `LLM`."""
    check_number("draft_tokens", draft_tokens, Integral, 1, MAX_DRAFTS)
    check_number("snapshot_mib", snapshot_mib, Integral, 0)
    if draft not in (None, LOOKUP) and not (isinstance(draft, str | os.PathLike) and is_model_folder(Path(draft))):
        raise KvplugError(f"draft is {draft!r}, but must be {LOOKUP!r} or a model folder.")
    model = open_model(folder, backend, threads)
    manifest = model.manifest
    tokenizer = (
        Tokenizer(folder, manifest.special_tokens, manifest.max_context) if (folder / TOKENIZER).exists() else None
    )
    drafter: Drafter | None = None
    if draft == LOOKUP:
        drafter = PromptLookup()
    elif draft is not None:
        # Another vocabulary would change no output, but no draft would ever be accepted.
        if tokenizer and Path(draft, TOKENIZER).exists() and not tokenizer.agrees_with(Tokenizer(Path(draft), {})):
            raise KvplugError(
                f"The draft model {draft} has another tokenizer than the model. Pick one of the same family."
            )
        drafter = DraftModel(open_model(Path(draft), backend, threads), manifest.vocab_size)
    engine = Engine(model, cache_tokens, drafter, int(draft_tokens), snapshot_mib)
    return engine, InputProcessor(folder, manifest, engine.limits, tokenizer)
