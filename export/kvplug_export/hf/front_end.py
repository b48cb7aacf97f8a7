"""The pipeline's front end for transformers models."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvplug.errors import KvplugError, first_line
from kvplug_export.hf import tracing
from kvplug_export.hf.architecture import is_recurrent
from kvplug_export.hf.discovery import discover_layers
from kvplug_export.hf.layer_progress import reporting_layers
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.reference import source_reference
from kvplug_export.hf.rope import long_rope_after
from kvplug_export.hf.sizes import estimate_needs
from kvplug_export.hf.source import Source
from kvplug_export.hf.streaming.stored_forms import use_stored_forms
from kvplug_export.io.sidecars import TextFiles
from kvplug_export.pipeline import Converted, Progress
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.policy import Verdict
from kvplug_export.verify.sequences import check_passages, sample_corpus

WIDER_TYPE = {"float16": "Try bfloat16.", "bfloat16": "Try float32."}


@dataclass
class TransformersFrontEnd:
    """A `FrontEnd` that traces the model in float32, with our ops in place of its attention."""

    model: Any
    tokenizer: Any
    trusted: bool
    dtype: str
    optional_inputs: list[str]
    quantisation: Quantisation
    progress: Progress

    def read_text_files(self) -> TextFiles:
        self._source = Source(self.model, self.tokenizer, self.trusted)
        return self._source.text

    def convert(self, folder: Path) -> Converted:
        source = self._source
        if "tree_mask" in self.optional_inputs and is_recurrent(source.config):
            raise self.refusal(
                "--speculative is for trees of drafts, which its recurrent layers cannot verify. "
                "Leave it out: any export of this model verifies a chain of drafts."
            )
        switch = long_rope_after(source.config)
        corpus = sample_corpus(folder, source.config.vocab_size)
        passages = check_passages(corpus, source.max_context, source.window, switch)
        needs = estimate_needs(source, passages, self.dtype, self.quantisation)
        if reason := needs.shortage(folder):
            raise self.refusal(reason)
        self.progress(f"Opening its weights. The export needs {needs}")
        source.load_weights()
        try:
            with quiet():
                discovery = discover_layers(source.model)
                self.progress("Running the source model")
                reference = source_reference(source, passages, self.dtype, self.progress)
                self.progress("Tracing it to ONNX")
                with reporting_layers(source.model, "Tracing it to ONNX:", self.progress):
                    traced = tracing.trace(source.model, discovery, self.optional_inputs)
        except Exception as error:  # the model's own code runs here, and can raise anything
            raise self.refusal(first_line(error.__cause__ or error)) from error
        del source.model
        use_stored_forms(traced)
        return Converted(
            traced,
            replace(
                discovery.spec(self.optional_inputs), vocab_size=reference.vocab_size, max_context=source.max_context
            ),
            self.dtype,
            source.config.model_type,
            heads=discovery.heads,
            reference=reference,
            long_rope_after=switch,
        )

    def refusal(self, reason: str) -> KvplugError:
        return self._source.refusal(reason)

    def remedy(self, verdict: Verdict) -> str:
        wider = WIDER_TYPE.get(self.dtype, "")
        return f"It does something that kvplug does not reproduce in {self.dtype}. {wider}" if verdict.failed else wider
