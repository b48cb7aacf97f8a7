"""The bodies of the two completions routes: OpenAI's fields, and vLLM's names for the rest."""

import json
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field, model_validator

from kvplug.runtime.sampling.params import Options
from kvplug_serve.fields import Fields, Flag, JsonObject, check_unicode, must_be
from kvplug_serve.messages import Message, NamedChoice, Tool, conversation
from kvplug_serve.protocol import ApiError, CompletionRequest, Json, Prompt, ToolUse

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_TOOLS = 128
MAX_LOGPROBS = 20
# The runtime has these under the same names.
SAME_NAMES = {
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "ignore_eos",
    "min_tokens",
    "skip_special_tokens",
}

Count = Annotated[int, Field(ge=0), must_be("an integer of at least 0")]
Positive = Annotated[int, Field(ge=1), must_be("an integer of at least 1")]
Share = Annotated[float, Field(ge=0, le=1), must_be("a number from 0 to 1")]
Penalty = Annotated[float, Field(ge=-2, le=2), must_be("a number from -2 to 2")]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), must_be(f"an integer from 0 to {MAX_LOGPROBS}")]
Tokens = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[
    Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)],
    must_be(f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"),
]
Biases = Annotated[
    dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]],
    must_be("an object of token ids and numbers from -100 to 100"),
]
Prompts = Annotated[
    str | Tokens | Annotated[list[str | Tokens], Field(max_length=MAX_CHOICES, fail_fast=True)],
    must_be(f"a string, a list of token ids, or a list of up to {MAX_CHOICES} of those"),
]
Choices = Annotated[list[str], Field(min_length=1, fail_fast=True), must_be("a list of at least one string")]


class StreamOptions(Fields):
    neutral: ClassVar = {"include_obfuscation": [False], "continuous_usage_stats": [False]}

    include_usage: Flag = False


class NamedSchema(Fields):
    ignored: ClassVar = {"name", "description", "strict"}

    definition: JsonObject = Field(default_factory=dict, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_schema: JsonObject | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: Choices | None = None


class Body(Fields):
    """The fields that both routes have."""

    ignored: ClassVar = {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    }
    neutral: ClassVar = {
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "length_penalty": [1],
        "modalities": [["text"]],
        "store": [False],
        "suffix": [""],
        "use_beam_search": [False],
    }
    synonyms: ClassVar = {"guided_regex": "regex", "guided_grammar": "grammar"}

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES), must_be(f"an integer from 1 to {MAX_CHOICES}")] = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2), must_be("a number from 0 to 2")] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1), must_be("an integer of at least -1")] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), must_be("an integer of 64 bits")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0), must_be("a number above 0")] | None = None
    logit_bias: Biases | None = None
    stop: Stops | None = None
    stop_token_ids: Tokens | None = None
    ignore_eos: Flag | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonObject | None = None
    guided_choice: Choices | None = None
    regex: str | None = None
    grammar: str | None = None
    stream: Flag = False
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _valid_unicode(cls, given: object) -> object:
        for name, value in given.items() if isinstance(given, dict) else ():
            check_unicode("A field's name", name)
            check_unicode(name[:100], value)
        return given

    def _request(self, prompts: list[Prompt], options: Json, **more: Any) -> CompletionRequest:
        if len(prompts) * self.n > MAX_CHOICES:
            problem = f"are more than the {MAX_CHOICES} answers of one request"
            raise ApiError(400, f"{len(prompts)} prompts with n = {self.n} {problem}.", "prompt")
        constraint_field, constraint = self._constraint()
        given = {name: value for name, value in (self._options() | constraint).items() if value is not None}
        return CompletionRequest(
            prompts,
            cast(Options, options | given),
            stream=self.stream,
            include_usage=bool(self.stream_options and self.stream_options.include_usage),
            constraint_field=constraint_field,
            **more,
        )

    def _options(self) -> Json:
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give only one.", "max_tokens")
        return self.model_dump(include=SAME_NAMES) | {
            "chat": False,
            "samples": self.n,
            "max_new_tokens": next(iter(limits), None),
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "seed": None if self.seed is None else self.seed % 2**64,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()} or None,
            "stop": self.stop,
            "stop_tokens": self.stop_token_ids or None,
        }

    def _constraint(self) -> tuple[str | None, Json]:
        """Return the field that constrains the answer, if there is one, and the runtime's option for it."""
        structured = self.structured_outputs or StructuredOutputs.model_construct()
        constraints = [
            ("response_format", "json_schema", self._response_schema()),
            ("structured_outputs.json", "json_schema", structured.json_schema),
            ("structured_outputs.regex", "regex", structured.regex),
            ("structured_outputs.grammar", "grammar", structured.grammar),
            ("structured_outputs.choice", "grammar", _one_of(structured.choice)),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_choice", "grammar", _one_of(self.guided_choice)),
            ("regex", "regex", self.regex),
            ("grammar", "grammar", self.grammar),
        ]
        given = [(field, {option: value}) for field, option, value in constraints if value is not None]
        if len(given) > 1:
            raise ApiError(400, f"{given[0][0]} and {given[1][0]} both constrain the answer. Give one.", given[0][0])
        return given[0] if given else (None, {})

    def _response_schema(self) -> Json | None:
        if not self.response_format or self.response_format.type == "text":
            return None
        if self.response_format.type == "json_object":
            return {"type": "object"}
        if not self.response_format.json_schema:
            raise ApiError(400, "response_format.json_schema is missing.", "response_format.json_schema")
        return self.response_format.json_schema.definition


class CompletionBody(Body):
    ignored: ClassVar = Body.ignored | {"parallel_tool_calls"}
    neutral: ClassVar = Body.neutral | {"tool_choice": ["none", "auto"], "tools": [[]], "top_logprobs": [0]}

    prompt: Prompts
    max_tokens: Count | None = None
    logprobs: Annotated[Alternatives | Literal[False], must_be(f"an integer from 0 to {MAX_LOGPROBS}")] | None = None
    echo: Flag = False
    skip_special_tokens: Flag | None = None

    def request(self) -> CompletionRequest:
        is_one = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt[:1])
        prompts = cast(list[Prompt], [self.prompt] if is_one else self.prompt)
        if not all(prompts):
            raise ApiError(400, "prompt is empty.", "prompt")
        options = {"max_new_tokens": 16}
        if self.logprobs is not None and self.logprobs is not False:
            options["logprobs"] = self.logprobs
            if self.echo:
                options["prompt_logprobs"] = self.logprobs
        if self.max_tokens == 0:
            options.setdefault("prompt_logprobs", 0)  # the runtime runs a prompt by itself only to score it
        return self._request(prompts, options, echo=self.echo)


class ChatBody(Body):
    neutral: ClassVar = Body.neutral | {"add_generation_prompt": [True], "echo": [False], "skip_special_tokens": [True]}

    messages: Annotated[list[Message], Field(fail_fast=True)]
    logprobs: Flag = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedChoice, must_be("'none', 'auto', 'required' or a function")
    ] = "auto"
    parallel_tool_calls: Flag = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    reasoning_effort: str | None = None

    def request(self) -> CompletionRequest:
        if not self.messages:
            raise ApiError(400, "messages is [], but must have at least one message.", "messages")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        # The default of max_tokens is the replica's, since it depends on the size of its cache.
        options: Json = {"logprobs": self.top_logprobs} if self.logprobs else {}
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        if variables := effort | self.chat_template_kwargs:
            options["chat_template_kwargs"] = variables
        return self._request([conversation(self.messages)], options, chat=True, tool_use=self._tool_use())

    def _tool_use(self) -> ToolUse | None:
        names = [tool.function.name for tool in self.tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ApiError(400, f"tools has two functions named {twice[0]!r}.", "tools")
        if self.tool_choice == "none" or (self.tool_choice == "auto" and not names):
            return None
        chosen = self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None
        if not names or chosen not in (None, *names):
            raise ApiError(400, "tool_choice asks for a function that is not in tools.", "tool_choice")
        return ToolUse(
            [tool.model_dump(exclude={"function": {"strict"}}) for tool in self.tools],
            required=self.tool_choice != "auto",
            parallel=self.parallel_tool_calls and chosen is None,
            chosen=chosen,
            strict=frozenset(tool.function.name for tool in self.tools if tool.function.strict),
        )


def _one_of(texts: list[str] | None) -> str | None:
    """Return the grammar of a choice among texts."""
    return f"start: {' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)}" if texts else None
