"""Checking every expert of a model, whichever of them a text would choose.

A text leaves some experts nearly unused. In a model that rounds, damage to those also looks like the rerouting of a
near tie. So here each token gets its experts in turn, by its position: all have equal work, and nothing ties.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from kvplug.backends.base import allocate_caches
from kvplug.dtypes import Array
from kvplug.graph.toolkit import Builder
from kvplug.model.folder import EXPERT_LOGITS, MODEL
from kvplug.model.step import Segment, completed, pack_step
from kvplug.ort.binding import run_in_place
from kvplug_export.verify.noise import open_changed
from kvplug_export.verify.perturbations import perturb, routers
from kvplug_export.verify.policy import Verdict, judge_logits
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import replay
from kvplug_export.verify.sequences import Passage

CHOICES = "kvplug.choices."


def store_expert_logits(folder: Path, passages: Sequence[Passage]) -> None:
    """Record the model's logits with its experts taken in turn, and their noise."""
    reference = Reference.of(passages, replay(open_changed(folder / MODEL, _route_in_turn), passages))
    noise = reference.distances(replay(open_changed(folder / MODEL, _route_in_turn, perturb), passages))
    replace(reference, noise={"float32": noise}).write(folder / EXPERT_LOGITS)


def judge_experts(file: Path) -> tuple[Verdict, int]:
    """Run the model in the same way, on the CPU. Return the verdict and the number of rows compared."""
    reference = Reference.read(file.parent / EXPERT_LOGITS)
    found = reference.distances(replay(open_changed(file, _route_in_turn), reference.passages))
    return judge_logits(found, reference, "float32"), len(found.error)


def unchosen_experts(file: Path, passages: Sequence[Passage]) -> int:
    """Count the experts, over all layers, that no compared position of the passages chooses."""
    model = open_changed(file, _output_choices)
    spec = model.manifest.spec
    counts: dict[str, Array] = {}
    for tokens, first in passages:
        step = completed(pack_step([Segment(tokens.tolist(), 0, [0])], len(tokens)), spec)
        outputs = run_in_place(model.session, step.inputs() | allocate_caches(spec, 1, len(tokens), np.zeros))
        for name, chosen in outputs.items():
            if name.startswith(CHOICES):
                by_token = chosen.reshape(len(tokens), -1)
                counts[name] = counts.get(name, 0) + by_token[first:].sum(axis=0)
    return sum(int((count == 0).sum()) for count in counts.values())


def _route_in_turn(model: ir.Model) -> None:
    """Give the token at position `p` the `k` experts from `p * k` on, with equal scores."""
    op = Builder(model.graph)
    positions = next(value for value in model.graph.inputs if value.name == "position_ids")
    for router in routers(model):
        with op.before(router.node):
            experts = op("Shape", router.scores, start=-1)
            first = op("Mul", op("Unsqueeze", positions, [1, 2]), router.top_k)
            is_chosen = op("Less", op("Mod", op("Sub", op.arange(experts), first), experts), router.top_k)
            score = op("Reciprocal", op("Cast", router.top_k, to=ir.DataType.FLOAT))
            by_token = op("Shape", op.reshape(router.scores, op.size(positions, 0), -1, experts))
            scores = op("Expand", op("Where", is_chosen, score, 0.0), by_token)
            router.node.replace_input_with(router.input, op("Reshape", scores, op("Shape", router.scores)))


def _output_choices(model: ir.Model) -> None:
    """Add an output for each router, with 1 for each expert that a token chooses."""
    op = Builder(model.graph)
    for index, router in enumerate(routers(model)):
        last, _ = router.last_choice(op)
        chosen = op.cast(op("GreaterOrEqual", router.scores, last), ir.DataType.FLOAT)
        chosen.name = f"{CHOICES}{index}"
        model.graph.outputs.append(chosen)
