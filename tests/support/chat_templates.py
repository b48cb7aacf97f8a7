"""A small chat template for each way of writing tool calls and reasoning."""

# ruff: noqa: RUF001


def template(call, opening="", separator="", closing="", prompt="", tools="{{ tools | tojson if tools }}"):
    """Return a template that writes each call by `call`, in which `f` is its function."""
    calls = (
        f"{{% if m.tool_calls %}}{{{{ {opening!r} }}}}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}{{{{ {closing!r} }}}}{{% endif %}}"
    )
    turn = "({{ m.role }}){{ m.content }}" + calls + "<|end|>"
    ending = "{% if add_generation_prompt %}(assistant)" + prompt + "{% endif %}"
    return tools + "{% for m in messages %}" + turn + "{% endfor %}" + ending


def pairs(text, separator=""):
    loop = "{% for key, value in f.arguments.items() %}"
    return loop + text + f"{{{{ {separator!r} if not loop.last }}}}" + "{% endfor %}"


JSON = "{{ f.arguments | tojson }}"
BARE = "{{ value if value is string else value | tojson }}"
TAGGED = '<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + JSON + "}\n</tool_call>"
PYTHON = "{{ f.name }}(" + pairs("{{ key }}={{ value | tojson }}", ", ") + ")"
SECTION = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>"}
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% for c in m.tool_calls %} to=functions.{{ c.function.name }}<|message|>{{ c.function.arguments }}{% else %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TEMPLATES = {
    "tagged": template(TAGGED, separator="\n"),
    "bare": template('{"name": "{{ f.name }}", "parameters": ' + JSON + "}", separator="; "),
    "list": template(
        '{"name": "{{ f.name }}", "arguments": ' + JSON + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"
    ),
    "args": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON),
    "xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + pairs("<parameter={{ key }}>\n" + BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
    ),
    "keys": template(
        "<tool_call>{{ f.name }}"
        + pairs("<arg_key>{{ key }}</arg_key><arg_value>" + BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "section": template("<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>", **SECTION),
    "fenced": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}\n```<｜tool▁call▁end｜>",
        separator="\n",
        tools="",
        **SECTION,
    ),
    "python": template(PYTHON, "[", ", ", "]"),
    "tagged python": template(PYTHON, "<function_calls>", "\n", "</function_calls>"),
}
THINKING = template(TAGGED, separator="\n", prompt="{{ '<think></think>' if enable_thinking is false }}")
OPENS_THINKING = template(TAGGED, separator="\n", prompt="{{ '<think>\n' }}{# </think> #}")
UNKNOWN = template("CALL {{ f.name }} WITH " + JSON)
TOKENS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<arg_value>", "</arg_value>", "<think>", "</think>"),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<function_calls>"),
]
