"""Tracing a transformers model into ONNX, with our ops in place of its attention and recurrences."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import onnx_ir as ir
import torch
from onnxscript.rewriter.rules.common import slice_split_rule
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from kvplug.errors import KvplugError, first_line
from kvplug.model.spec import ModelSpec
from kvplug.model.step import Segment, completed, pack_step, padded
from kvplug_export.hf.handlers import Emitter, LayerDiscovery
from kvplug_export.hf.indices import Indices
from kvplug_export.hf.rope import FixedRope, text_only_rope
from kvplug_export.hf.streaming.placeholders import attaching_weights, placeholders
from kvplug_export.hf.substitution import handled_by
from kvplug_export.io.onnx_files import clear_metadata

ONNX_OPSET = 21


class ComplexAsPairs(TorchFunctionMode):
    """Unsqueezes complex tensors as pairs of reals. Some rotary embeddings need that, and torch's exporter cannot."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.unsqueeze and len(args) == 2 and args[0].is_complex():
            return torch.view_as_complex(torch.view_as_real(args[0]).unsqueeze(args[1] % (args[0].ndim + 1)))
        return func(*args, **kwargs or {})


class PagedModel(torch.nn.Module):
    """The exported model's interface. Its packed tokens pass through the source model as a batch of one."""

    def __init__(self, model: Any, discovery: LayerDiscovery, spec: ModelSpec) -> None:
        super().__init__()
        self.model = model
        self.discovery = discovery
        self.spec = spec
        self.rope = FixedRope(model)

    def forward(self, inputs: list[Tensor], states: list[Tensor]) -> tuple[Tensor, ...]:
        step = dict(zip(self.spec.inputs, inputs, strict=True))
        indices = Indices(**{field.name: step[field.name] for field in fields(Indices) if field.name in step})
        names = [state.name for state in self.spec.all_states]
        emitter = Emitter(self.discovery, indices, dict(zip(names, states, strict=True)))
        with (
            handled_by(self.model, emitter),
            self.rope.by_sequence(indices),
            text_only_rope(self.model),
            ComplexAsPairs(),
        ):
            output = self.model(
                input_ids=step["input_ids"][None],
                position_ids=step["position_ids"][None],
                logits_to_keep=step["logit_rows"],
                use_cache=False,
            )
        return output.logits.squeeze(0), *emitter.states.values()


def trace(model: Any, discovery: LayerDiscovery, optional_inputs: Sequence[str] = ()) -> ir.Model:
    """Return the float32 ONNX graph of the model, with our ops and the inputs of a step."""
    spec = discovery.spec(optional_inputs)
    # Every size differs from the others and from 1, or the tracer would take them for equal or fixed.
    example = pack_step([Segment([0] * 3, 0, range(5), 2), Segment([0] * 4, 0, range(5), 2)], block_size=11)
    inputs = [torch.from_numpy(array) for array in padded(completed(example, spec), words=13).inputs().values()]
    shapes = spec.shapes({"num_blocks": 6, "block_size": 11, "num_slots": 17})
    # They are never read or written, so the system gives them no memory.
    states = [torch.empty(shapes[state.name], dtype=torch.float32) for state in spec.all_states]
    paged = PagedModel(model, discovery, spec).eval()
    try:
        with placeholders(paged) as weights:
            program = torch.onnx.export(
                paged,
                (inputs, states),
                input_names=spec.input_names,
                output_names=spec.output_names,
                dynamic_shapes=(
                    [_open_dims(step_input.symbols) for step_input in spec.inputs.values()],
                    [_open_dims(state.symbols) for state in spec.all_states],
                ),
                opset_version=ONNX_OPSET,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise KvplugError(_trace_failure(error)) from None
    assert program is not None
    with attaching_weights(program.model.graph, weights), _linear_optimiser():
        program.optimize()
    clear_metadata(program.model)
    return program.model


def _open_dims(symbols: Sequence[str | int]) -> dict[int, str]:
    return {axis: symbol for axis, symbol in enumerate(symbols) if isinstance(symbol, str)}


def _trace_failure(error: BaseException) -> str:
    """Return the reason in the innermost error. The exporter's own only point to a stack trace."""
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, KvplugError):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return "its code branches on the values in a tensor, which a traced graph cannot do."
    return f"torch cannot trace it to ONNX: {first_line(error)}"


@contextmanager
def _linear_optimiser() -> Iterator[None]:
    """In this block, try onnxscript's rule for pairs of slices only at a Slice.

    Otherwise it walks the whole graph at every node. The optimiser has no option to leave one of its rules out.
    """
    rule: Any = slice_split_rule

    def try_at_slices(model: ir.Model, graph: Any, node: ir.Node, **options: Any) -> Any:
        return type(rule).try_rewrite(rule, model, graph, node, **options) if node.op_type == "Slice" else None

    rule.try_rewrite = try_at_slices
    try:
        yield
    finally:
        vars(rule).pop("try_rewrite", None)  # an export in another thread may have removed it
