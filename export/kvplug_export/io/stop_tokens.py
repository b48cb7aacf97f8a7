"""The tokens that end an answer."""

from collections.abc import Iterable

from kvplug.errors import KvplugError
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.outline import best_outline
from kvplug_export.io.checkpoint_files import Fields, integers
from kvplug_export.io.tokenizer import TokenizerSpec

END_FIELDS = ("eos_token_id", "eot_token_id", "eom_token_id")
ANSWER = "kvpluganswer"


def stop_tokens(configs: Iterable[Fields], tokenizer: TokenizerSpec) -> list[int]:
    """Collect every end token that is named anywhere, since a fine-tune often leaves some of its files stale."""
    tokens = [token for config in configs for name in END_FIELDS for token in integers(config, name) if token >= 0]
    return list(dict.fromkeys([*tokens, *tokenizer.end_tokens, *_end_of_turn(tokenizer)]))


def _end_of_turn(tokenizer: TokenizerSpec) -> list[int]:
    """Return the control token, if any, that the chat template writes after a final answer."""
    if tokenizer.backend is None or not tokenizer.template:
        return []
    template = ChatTemplate(tokenizer.template, tokenizer.special_tokens)
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": ANSWER}]
    try:
        text = template.render(best_outline(template, messages).messages, add_generation_prompt=False)
    except KvplugError:  # the model still takes plain text, and a chat reports the template's error
        return []
    ending = text.partition(ANSWER)[2].lstrip()
    added = tokenizer.backend.get_added_tokens_decoder()
    found = [number for number, token in added.items() if token.special and ending.startswith(token.content)]
    return sorted(found, key=lambda number: len(added[number].content))[-1:]
