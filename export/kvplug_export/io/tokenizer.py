"""A checkpoint's tokenizer: its own tokenizer.json, with what the files beside it add."""

import warnings
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from kvplug.errors import KvplugError
from kvplug.model.folder import TOKENIZER
from kvplug_export.io import added_tokens
from kvplug_export.io.added_tokens import SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG
from kvplug_export.io.chat_templates import read_template
from kvplug_export.io.checkpoint_files import CheckpointFiles, Fields, integers

END_TOKEN_NAMES = ("eos_token", "eot_token", "eom_token", "eod_token", "end_of_turn_token")
GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer with its chat template and named tokens. Without `backend`, a model takes token ids only."""

    backend: Tokenizer | None = None
    json: str = ""  # the backend, as a tokenizer.json
    template: str = ""
    special_tokens: dict[str, str] = field(default_factory=dict)
    end_tokens: list[int] = field(default_factory=list)


def read_tokenizer(files: CheckpointFiles, converted: TokenizerSpec | None = None) -> TokenizerSpec:
    """Read the tokenizer. `converted` was made from another form of vocabulary, where there is no tokenizer.json."""
    settings = added_tokens.read_settings(files)
    numbered = added_tokens.numbered_tokens(files, settings)
    named = {name: token.content for name, token in added_tokens.named_tokens(settings).items()}
    # A fine-tune often changes its end token in one of the two files alone.
    ends = [end for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP) for end in _end_texts(files.json(name))]
    if converted and converted.backend:
        backend = converted.backend
        text = converted.json
        added_tokens.check_ids(backend, numbered)
        named = converted.special_tokens | named
    elif files.find(TOKENIZER):
        text = files.text(TOKENIZER)
        backend = parse_tokenizer(text, str(files.find(TOKENIZER)))
        count = len(backend.get_added_tokens_decoder())
        added_tokens.add_numbered_tokens(backend, numbered)
        added_tokens.add_special_tokens(backend, added_tokens.special_tokens(settings))
        if len(backend.get_added_tokens_decoder()) > count:
            text = backend.to_str()
        named = _tokens_of_the_class(files, settings, backend) | named
        _warn_if_bos_differs(settings, backend, named)
    else:
        return TokenizerSpec(end_tokens=[number for number, token in numbered.items() if token.content in ends])
    return TokenizerSpec(backend, text, read_template(files), named, end_token_ids(backend, named, *ends))


def parse_tokenizer(text: str, owner: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode("")  # a damaged post-processor shows only now
    except BaseException as error:
        # tokenizers raises the bare Exception, or on a panic a class that cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise KvplugError(f"{owner} cannot be read: {error}") from None
    if tokenizer.get_vocab_size() <= sum(token.special for token in tokenizer.get_added_tokens_decoder().values()):
        raise KvplugError(f"{owner} has no vocabulary beyond its special tokens, so it cannot read any text.")
    return tokenizer


def end_token_ids(tokenizer: Tokenizer, named: dict[str, str], *others: str) -> list[int]:
    """Return the ids of the end tokens among `named`, and of `others`, leaving out those that the tokenizer lacks."""
    return [token for token in map(tokenizer.token_to_id, [*_end_texts(named), *others]) if token is not None]


def _end_texts(settings: Fields) -> list[str]:
    named = added_tokens.named_tokens(settings)
    return [named[name].content for name in END_TOKEN_NAMES if name in named]


def _tokens_of_the_class(files: CheckpointFiles, settings: Fields, tokenizer: Tokenizer) -> dict[str, str]:
    """Find the BOS and EOS that a family's tokenizer class would supply, as GPT-2's does, from the model's config."""
    if settings.get("tokenizer_class") in GENERIC_CLASSES:
        return {}
    config = files.json("config.json")
    added = tokenizer.get_added_tokens_decoder()
    found = {}
    for name in ("bos_token", "eos_token"):
        numbers = [] if name in settings else integers(config, f"{name}_id")
        if numbers and numbers[0] in added:
            found[name] = added[numbers[0]].content
    return found


def _warn_if_bos_differs(settings: Fields, tokenizer: Tokenizer, named: dict[str, str]) -> None:
    wanted = settings.get("add_bos_token")
    if not isinstance(wanted, bool) or "bos_token" not in named:
        return
    adds_bos = tokenizer.encode("").ids[:1] == [tokenizer.token_to_id(named["bos_token"])]
    if adds_bos != wanted:
        warnings.warn(
            f"add_bos_token in {TOKENIZER_CONFIG} is not applied, because {TOKENIZER} decides: "
            f"plain text gets {'a' if adds_bos else 'no'} {named['bos_token']} in front.",
            stacklevel=1,
        )
