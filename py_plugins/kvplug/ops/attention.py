"""The parts of a schema that the attention ops have in common."""

from kvplug.errors import KvplugError
from kvplug.ops.schema import BATCH, INDEX, LSE, NUM_HEADS, PAGES, TOKENS, Attribute, Call, Dim, Tensor, flag

MAX_HEAD_SIZE = 1024
KEY_SIZE = Dim("key_size", minimum=1, maximum=MAX_HEAD_SIZE)
VALUE_SIZE = Dim("value_size", minimum=1, maximum=MAX_HEAD_SIZE)
LATENT_PAGES = (*PAGES[:2], Dim("1", minimum=1, maximum=1))

BLOCK_TABLE = Tensor("block_table", INDEX, (BATCH, Dim("table_width")), "Each sequence's blocks, in order.")
SEQ_LENS = Tensor("seq_lens", INDEX, (BATCH,), "Each sequence's length, the step's own tokens included.")
CU_SEQLENS_Q = Tensor(
    "cu_seqlens_q", INDEX, (BATCH + 1,), "The bounds of the sequences' tokens: from 0, non-decreasing."
)
TREE_MASK = Tensor(
    "tree_mask",
    INDEX,
    (TOKENS, Dim("words", minimum=1)),
    "Bit `j % 32` of word `j // 32` in token `i`'s row: it sees its sequence's `j`-th token of this step. "
    "Its own bit is not implied, bits past `i` are ignored, and everything before the step is seen. "
    "A sequence with more than `32 * words` query tokens is plain causal.",
    optional=True,
)

CAUSAL = flag("causal", 1, "0: every query sees all `seq_len` keys. A window or a tree mask is then refused.")
SCALE = Attribute("scale", float, "Multiplies `q·k`. Absent: `1 / sqrt(key_size)`.")
WINDOW = Attribute(
    "window",
    int,
    "Positions that a token sees, its own included. 0: no limit. Under a tree mask a step token's position "
    "is `seq_len - n + depth`, where `depth` counts the bits set below its own index.",
    default=0,
    minimum=0,
)
RETURN_LSE = flag("return_lse", 0, "1: `lse` is an output.")


def lse_output(doc: str = "The natural log of the softmax's denominator.") -> Tensor:
    return Tensor("lse", LSE, (TOKENS, NUM_HEADS), doc, present_if="return_lse")


def check_groups(call: Call, query: str, keys: str, advice: str = "") -> None:
    heads, kv_heads = (call.known_sizes.get(name) for name in ("num_heads", "kv_heads"))
    if heads and kv_heads and heads % kv_heads:
        raise KvplugError(
            f"{query} has {heads} heads, which is not a multiple of {keys}'s {kv_heads} KV heads.{advice}"
        )


def check_masks(call: Call) -> None:
    if not call.attributes["causal"] and (call.attributes["window"] or "tree_mask" in call.inputs):
        raise KvplugError(f"causal is 0, so there can be no {'window' if call.attributes['window'] else 'tree_mask'}.")
