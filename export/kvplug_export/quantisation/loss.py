"""What quantisation costs a model, on text that it was not calibrated on."""

import math

from kvplug.backends.base import Model
from kvplug.errors import KvplugError
from kvplug_export.verify.perplexity import HeldOutRun, Passages
from kvplug_export.verify.policy import top_1_agreement
from kvplug_export.verify.reference import Reference


class LossMeter:
    """Compares each stage of quantisation with the model before any, called `name`. The figures are by stage."""

    def __init__(self, source: Model, passages: Passages, name: str) -> None:
        self._passages = passages
        run = HeldOutRun(source, passages)
        self._reference = Reference.of(run.passages, run)
        self.perplexity = {name: run.perplexity}
        self.loss: dict[str, dict[str, float]] = {}

    def measure(self, stage: str, model: Model) -> None:
        run = HeldOutRun(model, self._passages)
        distances = self._reference.distances(run)
        if not math.isfinite(run.perplexity):
            raise KvplugError(f"The model's perplexity is {run.perplexity} at the stage '{stage}'.")
        self.perplexity[stage] = run.perplexity
        self.loss[stage] = {
            "kl_divergence": float(distances.kl.mean()),
            "top_1_agreement": top_1_agreement(distances, self._reference),
        }
