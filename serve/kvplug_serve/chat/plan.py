"""What a chat request with tools or reasoning asks of the runtime, and how its output is then read."""

from dataclasses import replace

from kvplug.runtime.sampling.grammar_source import checked_text, grammar_text
from kvplug.runtime.sampling.params import SamplingParams
from kvplug.runtime.text.chat import ChatTemplate
from kvplug.runtime.text.tokenizer import Tokenizer
from kvplug_serve.chat import formats
from kvplug_serve.chat.grammar import output_grammar
from kvplug_serve.chat.markers import Markers
from kvplug_serve.chat.prompt import for_template
from kvplug_serve.chat.reader import Layout
from kvplug_serve.chat.style import find_style
from kvplug_serve.protocol import ApiError, Json, ToolUse

TAIL_TOKENS = 32  # enough for a tag of reasoning, even in single bytes


class ChatPlanner:
    """Adapts requests to one model's chat template. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._style = style = find_style(template, tokenizer.added_tokens)
        literals = [*style.call_format.literals, *(style.reasoning or ())]
        if style.reasoning == formats.HARMONY_REASONING:
            literals += formats.HARMONY_ENDS
        controls = tokenizer.control_tokens(list(tokenizer.added_tokens))
        self._markers = Markers(tokenizer.added_tokens, set(controls), literals)

    def prompt(
        self, messages: list[Json], params: SamplingParams, tool_use: ToolUse | None
    ) -> tuple[list[Json], SamplingParams]:
        """Return the messages and the parameters with which the template renders the request whole."""
        if tool_use and (sample := self._style.calls.unknown):
            known = "; ".join(dict.fromkeys(format.name for format in (*formats.CALL_FORMATS, formats.HARMONY_CALLS)))
            problem = f"tools cannot be used: the model's chat template writes a call as {sample!r}"
            raise ApiError(
                400,
                f"{problem}, a format that kvplug cannot read. It reads: {known}.",
                "tools",
                "unsupported_parameter",
            )
        if (
            "reasoning_effort" in (params.chat_template_kwargs or {})
            and "reasoning_effort" not in self._template.source
        ):
            problem = "reasoning_effort is not supported by the model's chat template. Leave it out."
            raise ApiError(400, problem, "reasoning_effort", "unsupported_parameter")
        for index, tool in enumerate(tool_use.tools if tool_use else ()):
            checked_text(f"tools[{index}].function.parameters", tool["function"]["parameters"])
        messages, tools = for_template(self._style, messages, tool_use.tools if tool_use else [])
        return messages, replace(params, tools=tools)

    def layout(self, prompt: list[int], params: SamplingParams, tool_use: ToolUse | None) -> Layout | None:
        """Return what the output after this prompt may hold, or None if it can only be plain text."""
        reasoning = self._style.reasoning
        in_reasoning = False
        if reasoning and reasoning != formats.HARMONY_REASONING:
            tail = self._tokenizer.decode(prompt[-TAIL_TOKENS:], skip_special_tokens=False).rstrip()
            in_reasoning = tail.endswith(reasoning.opening)
            if tail.endswith(reasoning.closing):
                reasoning = None
        if not (reasoning or tool_use):
            return None
        layout = Layout(self._markers, reasoning, in_reasoning, is_constrained=params.constraint is not None)
        if not tool_use:
            return layout
        # A model that was not trained on calls, once made to write one, repeats it for as long as it may.
        parallel = tool_use.parallel and not (tool_use.required and self._style.uses_fallback)
        return replace(layout, calls=self._style.call_format, functions=tool_use.functions, parallel=parallel)


def constrained(params: SamplingParams, layout: Layout, tool_use: ToolUse | None) -> SamplingParams:
    """Return the parameters with a grammar for the whole output, if any part of it must follow one."""
    name = params.constraint
    if not (name or (tool_use and tool_use.is_enforced)):
        return params
    answer = grammar_text(name, getattr(params, name)) if name else None
    return replace(params, json_schema=None, regex=None, grammar=output_grammar(layout, tool_use, answer))
