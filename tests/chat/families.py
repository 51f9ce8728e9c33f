"""A small template of each family, and how its models write a reply."""

import json
from typing import NamedTuple

from forerun.chat.conversation import Tool
from forerun.chat.families import template_source

CITY, DAYS = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 9}
WEATHER = Tool("weather", "Forecasts.", {"properties": {"city": CITY, "days": DAYS}, "required": ["city"]})
CLOCK = Tool("clock", "Tells the time.")
TOOLS = [WEATHER, CLOCK]
ASK = [{"role": "user", "content": "Rain in Oslo?"}]
OSLO, NOW = ("weather", {"city": "Oslo", "days": 2}), ("clock", {})

CONTROLS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|python_tag|>", "<|end_header_id|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>", "<|eom|>"),
    *(
        "<|tool_call|>",
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
    ),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<｜tool▁sep｜>"),
    *("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
]
VISIBLE = ["<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]


def template(call, *, head="<|im_start|>{{ m.role }}\n", reply="<|im_start|>assistant\n", check=""):
    """`call` writes the function `f` of the call `c`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + check + head + "{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}" + reply + "{% endif %}"
    )


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


ALTERNATING = refusing("m.role == 'system' or (m.role == 'user') != (loop.index0 % 2 == 0)")
_ONE_CALL = refusing("m.tool_calls | length > 1")
_MISTRAL = refusing("m.role == 'tool' and m.tool_call_id | length != 9") + refusing(
    "m.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool')"
)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _tagged(pattern, arguments):
    return "".join(
        pattern.format(key, one if isinstance(one, str) else json.dumps(one)) for key, one in arguments.items()
    )


def _glm(name, arguments):
    return f"<tool_call>{name}{_tagged('<arg_key>{}</arg_key><arg_value>{}</arg_value>', arguments)}</tool_call>"


def _muse(name, arguments):
    body = _tagged('<atem:parameter name="{}">{}</atem:parameter>\n', arguments)
    invoke = f'<atem:invoke name="{name}">\n{body}</atem:invoke>'
    return f" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>"


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={_json(value)}' for key, value in arguments.items())})"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _xml(name, arguments):
    body = _tagged("<parameter={}>\n{}\n</parameter>\n", arguments)
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def _object(name, arguments, key="arguments", **more):
    return json.dumps({"name": name, key: arguments, **more}, ensure_ascii=False)


def _hermes(name, arguments):
    return f"<tool_call>\n{_object(name, arguments)}\n</tool_call>"


class Family(NamedTuple):
    source: str
    call: object
    between: str | None = "\n"  # two calls; None if a reply holds only one
    thought: str = ""
    answer: str = "{}"
    frame: str = "{}"  # of all the calls
    preamble: str = "{}"  # text before the calls
    bare_strings: bool = False

    def calls(self, *calls):
        return self.frame.format((self.between or "").join(self.call(*call) for call in calls))


FAMILIES = {
    "hermes": Family(
        template("<tool_call>{{ f | tojson }}</tool_call>{# <think> #}"), _hermes, thought="<think>\n{}\n</think>\n\n"
    ),
    "xml": Family(
        template(
            "<tool_call><function={{ f.name }}>{% for key, value in f.arguments | items %}"
            "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{# <think> #}"
        ),
        _xml,
        bare_strings=True,
        thought="<think>\n{}\n</think>\n\n",
    ),
    "llama": Family(
        template(
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
            head="{{ m.role }}<|end_header_id|>",
            check=_ONE_CALL,
        ),
        lambda name, arguments: _object(name, arguments, "parameters"),
        between=None,
    ),
    "mistral-list": Family(
        template("[TOOL_CALLS][{{ f | tojson }}]", check=_MISTRAL),
        lambda name, arguments: _object(name, arguments, id="a1b2c3d4e"),
        between=", ",
        frame="[TOOL_CALLS][{}]",
    ),
    "mistral": Family(
        template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{# [THINK] #}", check=_MISTRAL),
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments, ensure_ascii=False)}",
        between="",
        thought="[THINK]{}[/THINK]",
    ),
    "gemma": Family(
        template("<|tool_call>call:{{ f.name }}{{ f.arguments }}<tool_call|>"),
        lambda name, arguments: f"<|tool_call>call:{name}{_gemma(arguments)}<tool_call|>",
        between="",
        thought="<|channel>thought\n{}\n<channel|>",
    ),
    "harmony": Family(
        template(
            " to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}",
            head="<|start|>{{ m.role }}{{ m.thinking }}<|channel|>final<|message|>",
            reply="<|start|>assistant",
            check=_ONE_CALL + refusing("m.tool_calls and m.thinking and m.content"),
        ),
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + json.dumps(arguments, ensure_ascii=False)
        ),
        between=None,
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
    "glm": Family(
        template(
            "<tool_call>{{ f.name }}{% for key, value in f.arguments | items %}"
            "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
            head="<|im_start|>{{ m.role }}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}{% endif %}",
        ),
        _glm,
        between="",
        thought="<think>{}</think>",
        bare_strings=True,
    ),
    "granite": Family(
        "<|start_of_role|>available_tools<|end_of_role|>" + template(""), _object, ", ", frame="<|tool_call|>[{}]"
    ),
    "lfm": Family("List of tools: " + template(""), _python, ", ", frame="<|tool_call_start|>[{}]<|tool_call_end|>"),
    "olmo": Family(
        template("<function_calls>{{ f.name }}({{ f.arguments }})</function_calls>"),
        _python,
        frame="<function_calls>{}</function_calls>",
    ),
    "deepseek": Family(
        template("<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}").replace("if tools", "if false"),
        lambda name, arguments: f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(arguments)}<｜tool▁call▁end｜>",
        between="",
        frame="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    ),
    "deepseek-fenced": Family(
        template("{% if m.content is none %}<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}{% endif %}"),
        lambda name, arguments: (
            f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{_json(arguments)}\n```<｜tool▁call▁end｜>"
        ),
        frame="<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>",
    ),
    "kimi": Family(
        template("<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}"),
        lambda name, arguments: (
            f"<|tool_call_begin|>functions.{name}:7<|tool_call_argument_begin|>{_json(arguments)}<|tool_call_end|>"
        ),
        between="",
        frame="<|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
    ),
    "muse": Family(
        template(
            'to={{ f.name }}<|message|><atem:function_calls><atem:invoke name="{{ f.name }}">{{ f.arguments }}',
            reply="<|start|>assistant",
        ),
        _muse,
        between="<|eom|><|start|>assistant",
        thought=" to=self<|message|>{}<|eom|><|start|>assistant",
        answer=" to=user<|message|>{}",
        preamble=" to=user<|message|>{}<|eom|><|start|>assistant",
        bare_strings=True,
    ),
    "generic": Family(template_source("chatml"), _hermes),
}


def merged(events):
    """Events as pairs, with neighbours of one kind joined."""
    parts = []
    for kind, text in events:
        assert text
        if parts and parts[-1][0] == kind != "call":
            parts[-1] = kind, parts[-1][1] + text
        else:
            assert kind != "arguments" or parts[-1][0] == "call"
            parts.append((kind, text))
    return parts


def parts_of(exchange, *pieces):
    parser = exchange.parser()
    return merged([event for piece in pieces for event in parser.push(piece)] + parser.flush())


def read(exchange, text):
    """The reasoning, the content and the calls."""
    parts = parts_of(exchange, text)
    texts = {
        kind: [text for one, text in parts if one == kind] for kind in ("reasoning", "content", "call", "arguments")
    }
    calls = list(zip(texts["call"], map(json.loads, texts["arguments"]), strict=True))
    return "".join(texts["reasoning"]), "".join(texts["content"]), calls
