"""The tokens that end an answer."""

import warnings
from collections.abc import Sequence

from kvplug.errors import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.outline import best_outline
from kvplug_export.io.checkpoint_files import Fields, integers
from kvplug_export.io.tokenizer import TokenizerSpec

END_FIELDS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Fields of a generation config that change an answer, and that the runtime does not apply.
UNAPPLIED_FIELDS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
    "no_repeat_ngram_size",
)
ANSWER = "kvpluganswer"


def stop_tokens(configs: Sequence[Fields], tokenizer: TokenizerSpec) -> list[int]:
    """Collect every end token that is named anywhere, since a fine-tune often leaves some of its files stale."""
    tokens = [token for config in configs for name in END_FIELDS for token in integers(config, name) if token >= 0]
    tokens += [*tokenizer.end_tokens, *_end_of_turn(tokenizer)]

    unapplied = [name for name in UNAPPLIED_FIELDS if any(config.get(name) for config in configs)]
    added = tokenizer.backend.get_added_tokens_decoder() if tokenizer.backend else {}
    added_ids = {token.content: number for number, token in added.items()}
    for string in _stop_strings(configs):
        if string in added_ids:
            tokens.append(added_ids[string])
        else:
            unapplied.append(f"the stop string {string!r} (give it to each request as `stop`)")
    if unapplied:
        warnings.warn(f"These generation settings of the model are not applied: {', '.join(unapplied)}.", stacklevel=1)
    return list(dict.fromkeys(tokens))


def _stop_strings(configs: Sequence[Fields]) -> list[str]:
    found: object = next((config["stop_strings"] for config in configs if config.get("stop_strings")), [])
    return [*map(str, found)] if isinstance(found, list) else [str(found)]


def _end_of_turn(tokenizer: TokenizerSpec) -> list[int]:
    """Return the added token, if any, that the chat template writes after a final answer."""
    if tokenizer.backend is None or not tokenizer.template:
        return []
    template = ChatTemplate(tokenizer.template, tokenizer.special_tokens)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ANSWER}]
    try:
        text = template.render(best_outline(template, messages).messages, add_generation_prompt=False)
    except KvplugError as error:
        warnings.warn(f"{error}. The model may take only plain text, and not chats.", stacklevel=1)
        return []
    ending = text.partition(ANSWER)[2].lstrip()
    added = tokenizer.backend.get_added_tokens_decoder()
    found = [number for number, token in added.items() if ending.startswith(token.content)]
    return sorted(found, key=lambda number: len(added[number].content))[-1:]
