import json
import random
import re

import pytest

from forerun.chat.conversation import Tool
from tests.chat.families import FAMILIES, NOW, OSLO, TOOLS, parts_of, read, template

HERMES, XML, HARMONY = (FAMILIES[name] for name in ("hermes", "xml", "harmony"))
AWKWARD = "weather", {"city": 'a "b" \\ {é}\n</tool_call> 😀', "more": [1.5, {"a": None, "b": []}, True]}


def test_reasoning_content_and_calls_come_apart(exchange, family):
    asked, thought = exchange(family.source, tools=TOOLS), "Hm." if family.thought else ""
    calls = [AWKWARD] if family.between is None else [AWKWARD, NOW, OSLO]
    if family.bare_strings:  # so that one without a schema stays one
        calls[0] = "weather", {"city": AWKWARD[1]["city"]}
    assert read(asked, family.thought.format(thought) + family.calls(*calls)) == (thought, "", calls)
    assert read(asked, family.thought.format(thought) + family.answer.format("A < B\n")) == (thought, "A < B\n", [])


@pytest.mark.slow
@pytest.mark.parametrize("apart", [True, False])
def test_events_do_not_depend_on_the_cuts(exchange, family, apart):
    asked, rng = exchange(family.source, tools=TOOLS, reasoning_apart=apart), random.Random(0)
    whole = family.thought.format("Hm.") + family.calls(AWKWARD, OSLO) + family.answer.format(" So.")
    words = re.findall(r"</?[^<>]*>|\[/?\w+\]|\w+|.", whole, re.DOTALL)
    for _ in range(150):
        damaged = list(words)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randrange(3)] = rng.choices([*words, "\\u12", "\\"], k=rng.randrange(3))
        text = "".join(damaged)[: rng.choice([None, rng.randrange(len(whole))])]
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        parts = parts_of(asked, text)
        assert parts_of(asked, *text) == parts_of(asked, *pieces) == parts, text
        for kind, arguments in parts[:-1]:  # only the end can cut a call off
            assert kind != "arguments" or isinstance(json.loads(arguments), dict), text


def test_arguments_stream_and_stay_open_when_cut_off(exchange, family):
    asked, text = exchange(family.source, tools=TOOLS), family.calls(OSLO)
    assert "".join(event.text for event in asked.parser().push(text[: text.index("lo")])) == 'weather{"city": "Os'
    for end in range(text.index("city"), text.index("2", text.index("days"))):
        (_, name), (_, arguments) = parts_of(asked, text[:end])
        assert name == "weather"
        assert not arguments.endswith("}")


def test_what_is_no_call_is_content(exchange, family):
    text = family.calls(("unknown", {"a": 1}))
    reasoning, content, calls = read(exchange(family.source, tools=TOOLS), text)
    addressed = family in (HARMONY, FAMILIES["muse"])  # where the user is not the recipient
    assert (reasoning, content, calls) == ((text.partition("<|message|>")[2], "", []) if addressed else ("", text, []))


def test_a_fault_closes_the_arguments_and_keeps_the_rest(exchange):
    text = 'Look:\n<tool_call>{"name": "weather", "arguments": {"city": ["a\nb\\q", oops]}}'
    calls = [("weather", {"city": ["a\nb\\q"]})]
    assert read(exchange(HERMES.source, tools=TOOLS), text) == ("", "Look:, oops]}}", calls)


def test_xml_values_are_typed_by_the_schema(exchange):
    kinds = {"text": "string", "count": "integer", "flag": "boolean", "maybe": ["string", "null"], "list": "array"}
    fields = {name: {"type": kind} for name, kind in kinds.items()} | {"ref": {"$ref": "#/properties/text"}}
    given = {"text": "12", "count": "12", "flag": "True", "maybe": "7", "list": '["a"]', "ref": "null", "new": "NaN"}
    asked = exchange(XML.source, tools=[Tool("f", "", {"properties": fields})])
    typed = given | {"count": 12, "flag": True, "list": ["a"]}
    assert read(asked, XML.calls(("f", given))) == ("", "", [("f", typed)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama", '<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("mistral-list", '[TOOL_CALLS] [{"name":"clock","arguments":{}}]'),
        ("harmony", " to=functions.clock<|channel|>commentary json<|message|>{}"),
    ],
)
def test_other_spellings_of_a_call(exchange, allows, name, text):
    asked = exchange(FAMILIES[name].source, tools=TOOLS)
    assert read(asked, text) == ("", "", [NOW])
    assert allows(asked, text)


def test_a_prompt_may_end_inside_reasoning(exchange):
    asked = exchange(template("", reply="<think>\n"))
    assert read(asked, "\nHm.\n</think>\n\nYes <think>") == ("Hm.", "Yes <think>", [])


def test_a_repeated_end_of_reasoning_is_no_content(exchange):
    assert read(exchange(HERMES.source), "<think>Hm.</think>\n</think>\nYes </think>") == ("Hm.", "Yes </think>", [])


def test_reasoning_may_stay_in_the_content(exchange, family):
    text = family.thought.format("Hm.") + family.answer.format("Yes.")
    assert read(exchange(family.source, reasoning_apart=False), text) == ("", text, [])


def test_plain_text_passes_at_once(exchange):
    events = exchange(FAMILIES["generic"].source).parser().push(" <tool_call> \n")
    assert "".join(text for _, text in events) == " <tool_call> \n"


def test_long_and_deep_replies(exchange):
    head = '<tool_call>{"name": "weather", "arguments": {"city": '
    parts = parts_of(exchange(HERMES.source, tools=TOOLS), *" " * 20_000, head, *"[" * 5000, "?!")
    assert parts[1] == ("arguments", '{"city": ' + "[" * 5000 + "]" * 5000 + "}")


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_markup_of_a_call_that_is_cut_off_is_no_content(exchange, family, choice):
    asked, text = exchange(family.source, tools=TOOLS, choice=choice), family.calls(OSLO)
    # Where text may come too, it is a call only from the end of its opener on. Llama's has none.
    opener = re.match(r"<[^>]*>|\[\w+\]", text)
    first = 1 if choice == "required" else opener.end() if opener else text.index("city")
    for end in range(first, len(text)):
        assert "content" not in dict(parts_of(asked, text[:end])), text[:end]
