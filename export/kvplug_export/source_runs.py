"""Running the source model for the self-check: its logits, and how far rounding alone can move them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvplug.dtypes import Array
from kvplug.folder import TOKENIZER
from kvplug_export.probe import TAIL, Probe, probe_sequences, rerouted, unstable_among
from kvplug_export.replay import CHUNK
from kvplug_export.rope import long_rope_after
from kvplug_export.source import Source

PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.addmm, torch.bmm)
NEAR_TIE = 2e-5  # of a token's best score: some ten times what float32's rounding does to a deep model's
SAMPLE_TEXT = (
    "The tide turned at 6:45, and the boats came in.\n\nWhy is the sky blue? Air scatters short waves most.\n"
    "def mean(values):\n    return sum(values) / len(values)  # 1, 2, 3 -> 2.0\n"
)


def sample_texts(source: Source) -> list[Array]:
    """Models keep their largest activations for special tokens and delimiters, which random tokens seldom hit."""
    if TOKENIZER not in source.text.files:
        return []
    tokenizer = tokenizers.Tokenizer.from_str(source.text.files[TOKENIZER])
    special = "".join(source.text.special_tokens.values())
    texts = (np.array(tokenizer.encode(text).ids, np.int64) for text in (SAMPLE_TEXT, special + SAMPLE_TEXT))
    return [text[text < source.config.vocab_size][: source.max_context] for text in texts]


def source_probe(source: Source, dtype: str, has_experts: bool) -> Probe:
    """What an export in `dtype` is checked against."""
    reach = max(source.window, long_rope_after(source.config))
    probe = exact_probe(source.model, probe_sequences(source.config.vocab_size, source.max_context, reach))
    if dtype != "float32":
        return replace(allowing_for_16_bits(probe, source.in_type, dtype), may_reroute=has_experts)
    return allowing_for_ties(probe, source.model) if has_experts else probe


def exact_probe(model: Any, sequences: Sequence[Array]) -> Probe:
    logits = _tail_logits(model, sequences)
    return Probe(sequences, np.arange(logits.shape[1]), logits)


def allowing_for_16_bits(probe: Probe, in_type: Callable[[str], Any], dtype: str) -> Probe:
    """With how far transformers in `dtype` is from the float32 logits, and the unstable rows that this leaves out.

    At a few tokens any rounding can tip a model into other logits altogether. Such a row would fail a correct
    export, or widen the bound until it passed anything. The coarser type finds them for both.
    """
    errors = _row_errors(probe, in_type("bfloat16"), _Float32Sums())
    unstable = unstable_among(errors)
    if dtype == "float16":
        own = _row_errors(probe, in_type(dtype), _Float32Sums())
        # Where it overflows: given the range, its three more bits would make it this much better than bfloat16.
        errors = own if np.isfinite(own).all() else errors / 2**3
    return replace(probe, plain_error=float(np.delete(errors, unstable).max()), unstable_rows=unstable)


def allowing_for_ties(probe: Probe, model: Any) -> Probe:
    """In float32 too, rounding decides between experts that nearly tie, and a large model has a few in any text.

    The probe stays as it is unless deciding them the other way does move the model's logits.
    """
    errors = _row_errors(probe, model, _OtherSideOfTies())
    if errors.max() <= probe.tolerance / 2:
        return probe
    errors[rerouted(errors, len(errors))] = 0
    return replace(probe, plain_error=float(errors.max()), may_reroute=True)


def _row_errors(probe: Probe, model: Any, arithmetic: TorchFunctionMode) -> Array:
    with arithmetic:
        return np.asarray(np.abs(_tail_logits(model, probe.sequences) - probe.logits).max(axis=1))


class _Float32Sums(TorchFunctionMode):
    """16-bit matrix products as a GPU does them: summed in float32, and rounded once. Most CPUs' own are very slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in PRODUCTS or not args:
            return func(*args, **kwargs or {})
        return func(*(arg.float() if torch.is_tensor(arg) else arg for arg in args), **kwargs or {}).to(args[0].dtype)


class _OtherSideOfTies(TorchFunctionMode):
    """In a top-k, the runner-up takes the place of a last choice that is hardly ahead of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_tipped_top_k if func in (torch.topk, Tensor.topk) else func)(*args, **kwargs or {})


def _tipped_top_k(scores: Tensor, k: int, dim: int = -1, *options: bool, **named: bool) -> Any:
    values, chosen = scores.topk(k, dim, *options, **named)
    last, runner_up = values.min(dim, keepdim=True), scores.scatter(dim, chosen, -torch.inf).max(dim, keepdim=True)
    is_tie = (last.values - runner_up.values).abs() <= NEAR_TIE * values.abs().amax(dim, keepdim=True)
    chosen = torch.where(is_tie, chosen.scatter(dim, last.indices, runner_up.indices), chosen)
    return torch.return_types.topk((scores.gather(dim, chosen), chosen))


@torch.no_grad()
def _tail_logits(model: Any, sequences: Sequence[Array]) -> Array:
    """In chunks, since eager attention's memory grows with the square of its input."""
    tails = []
    for sequence in sequences:
        cache, parts = None, []
        # The first must show LongRoPE whether the sequence is long.
        cuts = list(range(max(CHUNK, long_rope_after(model.config) + 1), len(sequence), CHUNK))
        for chunk in torch.from_numpy(sequence)[None].tensor_split(cuts, dim=1):
            output = model(chunk, cache=cache, use_cache=True, logits_to_keep=TAIL)
            cache = output.cache
            parts.append(output.logits[0])
        tails.append(torch.cat(parts)[-TAIL:].float().numpy())
    return np.concatenate(tails)
