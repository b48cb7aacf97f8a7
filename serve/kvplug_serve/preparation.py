"""Turning a request into sequences, and each sequence's chunks into the deltas of its choice."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from kvplug.errors import CacheTooSmallError, InputError, KvplugError
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.results import Chunk, Logprob
from kvplug.runtime.sampling.params import CONSTRAINTS, Options, SamplingParams
from kvplug.runtime.sequence import Sequence
from kvplug_serve.chat.grammar import naming_the_function
from kvplug_serve.chat.markers import MarkedStream
from kvplug_serve.chat.plan import ChatPlanner, constrained
from kvplug_serve.chat.reader import OutputReader
from kvplug_serve.logprobs import MAX_HELD
from kvplug_serve.protocol import ApiError, CompletionRequest, Delta, Json, Prompt

# The API's names for the runtime's options.
FIELDS = {"max_new_tokens": "max_tokens", "samples": "n", "stop_tokens": "stop_token_ids", "prompt_logprobs": "echo"}


@dataclass
class Echo:
    text: str
    first_token: Logprob | None  # None if no logprobs were asked for


@dataclass
class Choice:
    """One sequence of a request, with what reads its output."""

    index: int
    sequence: Sequence
    reader: OutputReader | None = None
    echo: Echo | None = None  # until its first chunk

    def read(self, chunk: Chunk, delta: Delta) -> None:
        """Add the sequence's next chunk to a delta."""
        if self.echo:
            delta.text += self.echo.text
            if self.echo.first_token:
                delta.logprobs += [logprob or self.echo.first_token for logprob in chunk.prompt_logprobs or ()]
            self.echo = None
        if chunk.logprob:
            delta.logprobs.append(chunk.logprob)
        delta.finish_reason = chunk.finish_reason
        delta.stats = chunk.stats
        if not self.reader:
            delta.text += chunk.text
            return
        self.reader.push(chunk.text, chunk.finish_reason is not None, delta)
        if chunk.finish_reason == "stop" and self.reader.has_whole_calls():
            delta.finish_reason = "tool_calls"


class Preparer:
    """Renders and tokenizes a request's prompts, and compiles its grammar. Any thread may use it."""

    def __init__(self, inputs: InputProcessor, default_max_tokens: int) -> None:
        self._inputs = inputs
        self._defaults: Options = {"max_new_tokens": default_max_tokens, "temperature": 1, **inputs.sampling_defaults}
        tokenizer = inputs.tokenizer
        self._planner = ChatPlanner(tokenizer, tokenizer.template) if tokenizer and tokenizer.template else None
        if inputs.grammars:
            # Later this would stall every stream. If the tokenizer does not suit, requests that need it are told.
            with suppress(ValueError):
                inputs.grammars.vocabulary()

    def choices(self, request: CompletionRequest) -> list[Choice]:
        """Return the request's choices in order, or raise `ApiError`."""
        try:
            params = self._params(request.options)
            if request.chat and self._planner:
                return self._chat_choices(self._planner, request, params)
            return self._plain_choices(request, params)
        except KvplugError as error:
            raise refusal(error, request) from None

    def _params(self, options: Options) -> SamplingParams:
        params = self._inputs.read_options(self._defaults | options)
        if "stop_tokens" not in options:
            return params
        # The request's add to the model's own.
        usual = self._inputs.read_options({"ignore_eos": params.ignore_eos}).stop_tokens
        return replace(params, stop_tokens={*(params.stop_tokens or ()), *(usual or ())})

    def _plain_choices(self, request: CompletionRequest, params: SamplingParams) -> list[Choice]:
        prompts = [self._inputs.encode(prompt, params) for prompt in request.prompts]
        if params.prompt_logprobs is not None:
            count = sum(map(len, prompts)) * params.samples * (1 + params.prompt_logprobs)
            if count > MAX_HELD:
                problem = f"would give {count} logprobs with their alternatives, but a request may have {MAX_HELD}."
                raise InputError("prompt_logprobs", problem, "Send fewer prompts, or lower n or logprobs.")
        echoes = [
            self._echo(given, tokens, params) if request.echo else None
            for given, tokens in zip(request.prompts, prompts, strict=True)
        ]
        sequences = self._inputs.make_sequences(prompts, params, vary_repeats=False)
        return [
            Choice(index, sequence, echo=echoes[sequence.request_index]) for index, sequence in enumerate(sequences)
        ]

    def _echo(self, given: Prompt, tokens: list[int], params: SamplingParams) -> Echo:
        tokenizer = self._inputs.tokenizer
        first = tokenizer.token_bytes(tokens[0]) if tokenizer else b""
        unscored = (
            None if params.logprobs is None else Logprob(tokens[0], math.nan, first.decode(errors="replace"), first)
        )
        if isinstance(given, str):
            return Echo(given, unscored)
        return Echo(tokenizer.decode(tokens, skip_special_tokens=False) if tokenizer else "", unscored)

    def _chat_choices(self, planner: ChatPlanner, request: CompletionRequest, params: SamplingParams) -> list[Choice]:
        messages, params = planner.prompt(cast(list[Json], request.prompts[0]), params, request.tool_use)
        prompt = self._inputs.encode(messages, params)
        if not (layout := planner.layout(prompt, params, request.tool_use)):
            return [Choice(*pair) for pair in enumerate(self._inputs.make_sequences([prompt], params))]
        whole = constrained(params, layout, request.tool_use)
        try:
            sequences = self._inputs.make_sequences([prompt], whole)
        except InputError as error:
            # The lines of a client's own grammar are numbered by themselves.
            raise naming_the_function(error, whole.grammar) if whole.grammar and not params.grammar else error from None
        if layout.markers.codes and self._inputs.tokenizer:
            for sequence in sequences:
                sequence.text_stream = MarkedStream(self._inputs.tokenizer, prompt, params, layout.markers)
        return [Choice(index, sequence, OutputReader(layout)) for index, sequence in enumerate(sequences)]


def refusal(error: KvplugError, request: CompletionRequest) -> ApiError:
    """Word the runtime's refusal of a request in the API's terms."""
    if isinstance(error, CacheTooSmallError):
        remedy = "Lower max_tokens, shorten the prompt, or give the server a larger cache."
        return ApiError(400, f"{error.name} {error.problem} {remedy}")
    if not isinstance(error, InputError):
        return ApiError(400, str(error))
    name = FIELDS.get(error.name, error.name)
    if error.name in CONSTRAINTS:
        # A `grammar` may be the one for the whole output, which holds both.
        sources = (request.constraint_field, "tools" if request.tool_use and error.name == "grammar" else None)
        name = " or ".join(filter(None, sources)) or name
    param = "messages" if request.chat and name == "prompt" else name.partition(" ")[0]
    return ApiError(400, str(replace(error, name=name)), param)
