"""The tokens that a checkpoint declares outside its tokenizer.json, and adding them to the tokenizer."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvplug.errors import KvplugError
from kvplug_export.io.checkpoint_files import CheckpointFiles, Fields, section

TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
# In the order in which transformers gives ids to those that have none.
USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
LARGEST_GAP = 1 << 16


def read_settings(files: CheckpointFiles) -> Fields:
    """Merge the tokenizer's two files of settings. As in transformers, the map overrides only an old-style config."""
    config = files.json(TOKENIZER_CONFIG)
    tokens_map = files.json(SPECIAL_TOKENS_MAP)
    return tokens_map | config if "added_tokens_decoder" in config else config | tokens_map


def named_tokens(settings: Fields) -> dict[str, AddedToken]:
    """Return the tokens that have a name, such as bos_token, which a chat template can use."""
    fields = dict.fromkeys(USUAL_NAMES) | {name: value for name, value in settings.items() if name.endswith("_token")}
    fields |= section(settings, "model_specific_special_tokens") | section(settings, "extra_special_tokens")
    for name in USUAL_NAMES:
        if isinstance(fields[name], list):
            raise KvplugError(
                f"{name} is a list in the tokenizer's settings, but must be one token. "
                "Several stop tokens belong in eos_token_id of generation_config.json."
            )
    tokens = {name: _token(value, special=True) for name, value in fields.items()}
    return {name: token for name, token in tokens.items() if token is not None}


def special_tokens(settings: Fields) -> list[AddedToken]:
    """Return the named tokens, and those that are only listed as special."""
    tokens = list(named_tokens(settings).values())
    for name in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(listed := settings.get(name), list):
            tokens += filter(None, (_token(value, special=True) for value in listed))
    return tokens


def numbered_tokens(files: CheckpointFiles, settings: Fields) -> dict[int, AddedToken]:
    """Return the added tokens that are declared with an id, by that id."""
    special = {token.content for token in special_tokens(settings)}
    tokens = {}
    for content, number in files.json(ADDED_TOKENS).items():
        token = _token(content, special=content in special)
        if token is None or type(number) is not int or number < 0:
            raise files.unreadable(ADDED_TOKENS, f"{content!r}: {number!r} is not a token with its id.")
        tokens[number] = token
    for key, value in section(settings, "added_tokens_decoder").items():
        token = _token(value, special=isinstance(value, dict) and bool(value.get("special")))
        if token is None or not key.isdecimal():
            raise files.unreadable(TOKENIZER_CONFIG, f"{key!r}: {value!r} is not an id with its token.")
        token.special = token.special or token.content in special
        tokens[int(key)] = token
    return tokens


def add_numbered_tokens(tokenizer: Tokenizer, tokens: Mapping[int, AddedToken]) -> None:
    """Give each token that the tokenizer lacks its declared id. What the tokenizer has stays as it is."""
    added = _added_contents(tokenizer)
    missing: dict[int, AddedToken] = {}
    next_id = tokenizer.get_vocab_size()
    for number, token in sorted(tokens.items()):
        known = tokenizer.token_to_id(token.content)
        if known is None:
            if number < next_id:
                raise _wrong_id(token, number, f"the tokenizer has that id for {tokenizer.id_to_token(number)!r}")
            if number > next_id + LARGEST_GAP:
                raise _wrong_id(token, number, f"the tokenizer has only {next_id} tokens")
            # Ids are given in turn, so a gap needs tokens. Special ones have no text in an answer.
            missing |= {gap: AddedToken(f"<|unused_id_{gap}|>", special=True) for gap in range(next_id, number)}
            missing[number] = token
            next_id = number + 1
        elif known == number and token.content not in added:
            missing[number] = token
    tokenizer.add_tokens(list(missing.values()))
    check_ids(tokenizer, missing)


def add_special_tokens(tokenizer: Tokenizer, tokens: Iterable[AddedToken]) -> None:
    """Make the tokenizer read each of these as one token. One that has no id yet gets the next, as in transformers."""
    added = _added_contents(tokenizer)
    # Some fine-tunes pad with a character such as "!", which must not vanish from answers.
    wanted = [token for token in tokens if len(token.content) > 1]
    tokenizer.add_tokens([token for token in wanted if token.content not in added])


def check_ids(tokenizer: Tokenizer, tokens: Mapping[int, AddedToken]) -> None:
    for number, token in tokens.items():
        if (found := tokenizer.token_to_id(token.content)) != number:
            raise _wrong_id(token, number, f"the tokenizer gives it {found}")


def _added_contents(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.get_added_tokens_decoder().values()}


def _token(value: Any, special: bool) -> AddedToken | None:
    """Read a token that is written as its text, or as an object with its text and flags."""
    fields = value if isinstance(value, dict) else {"content": value}
    content = fields.get("content")
    if not (isinstance(content, str) and content):
        return None
    flags = {"normalized": not special} | {flag: bool(fields[flag]) for flag in FLAGS if flag in fields}
    return AddedToken(content, special=special, **flags)


def _wrong_id(token: AddedToken, number: int, reason: str) -> KvplugError:
    return KvplugError(
        f"The added token {token.content!r} is declared with the id {number}, but {reason}. "
        f"Correct {TOKENIZER_CONFIG} or {ADDED_TOKENS}."
    )
