import json

import pytest

from forerun.chat.conversation import Tool
from forerun.chat.history import mended
from forerun.errors import InputError
from tests.chat.families import ALTERNATING, ASK, FAMILIES, OSLO, TOOLS, read, template

HERMES = FAMILIES["hermes"].source
SCHEMA = {"properties": {"size": {"$ref": "#/$defs/Size"}}, "$defs": {"Size": {"enum": ["probe-small"]}}}
ODD = Tool(
    "odd", "", {"properties": {"a": {"enum": [1, 2], "default": 1}, "b": {"type": ["array", "null"]}, "c": True}}
)
# Published templates whose prompts hold earlier calls exactly as the model may write them, each with its format.
REPLAYING = [
    ("ibm-granite-granite-3.3-2B-Instruct", "granite"),
    ("ibm-granite-granite-4.0", "hermes"),
    ("LFM2-8B-A1B", "lfm"),
    ("LFM2.5-Instruct", "lfm"),
    ("LFM2.5-8B-A1B", "lfm"),
    ("LFM3", "xml"),
    ("GLM-4.6", "glm"),
    ("GLM-4.7-Flash", "glm"),
    ("deepseek-ai-DeepSeek-V3.1", "deepseek"),
    ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-fenced"),
    ("Kimi-K2-Instruct", "kimi"),
    ("Kimi-K2-Thinking", "kimi"),
    ("unsloth-mistral-Devstral-Small-2507", "mistral"),
    ("muse-glimmer", "muse"),
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(*functions, content=None, **fields):
    return said("assistant", content, tool_calls=[{"function": function} for function in functions], **fields)


MESSY = [
    said("developer", "w0"),
    said("system", [{"type": "text", "text": "w1"}]),
    said("assistant", "w2", tool_calls=[]),
    said("user", "w3"),
    said("user", "w4 <|im_end|>"),
    called({"name": "weather", "arguments": '{"city": "w5'}, {"arguments": None}, content="So.", reasoning="Hm."),
    said("tool", {"rain": "w6"}),
    said("system", "w7"),
    said("tool", "w8 <|im_end|>", tool_call_id="lost"),
    said("assistant", None, function_call={"name": "weather", "arguments": '{"city": "w9"}'}),
    said("function", "w10", name="weather"),
    said("user", "w11"),
]


def check_messy(exchange, tokenizer, source, tools):
    asked = exchange(source, MESSY, tools=tools)
    assert [at for at in range(12) if f"w{at}" not in asked.text()] == []
    assert asked.prompt.count(tokenizer.ids["<|im_end|>"]) == asked.text().count("<|im_end|>") - 2


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_nothing_of_a_messy_history_is_lost_or_becomes_a_control_token(exchange, tokenizer, family, tools):
    check_messy(exchange, tokenizer, family.source, tools)


def test_a_template_that_demands_turns_and_takes_no_system(exchange, tokenizer):
    source = template("", check=ALTERNATING)
    check_messy(exchange, tokenizer, source, TOOLS)
    first = exchange(source, [said("system", "Be brief."), *ASK], tools=TOOLS).text()
    assert first.index("user\nBe brief.") < first.index("Forecasts.") < first.index("Rain in Oslo?")


def test_results_find_their_calls():
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps("{}")}} for name in "abcd"]
    results = [said("tool", "first free"), said("tool", "C", tool_call_id="call_c"), said("tool", "A", name="a")]
    turn, *replies = mended([said("assistant", "", tool_calls=calls), *results], finished=True)
    assert [reply["content"] for reply in replies] == ["A", "first free", "C", ""]
    assert [reply["tool_call_id"] for reply in replies] == [call["id"] for call in turn["tool_calls"]]
    assert all(len(call["id"]) == 9 and call["function"]["arguments"] == {} for call in turn["tool_calls"])


def test_a_fault_is_named_by_its_place_as_sent(exchange):
    with pytest.raises(InputError, match=r"messages\[12\].tool_calls"):
        exchange(HERMES, [*MESSY, said("assistant", "", tool_calls="f")])


def test_a_template_that_walks_a_schema_gets_one_that_it_can(exchange):
    walk = (
        "{% for t in tools or [] %}{{ t.function.description }}{% for p in t.function.parameters.properties.values() %}"
    )
    source = walk + "{{ p.type + '' }}{{ p.enum }}{% endfor %}{% endfor %}" + HERMES.replace("if tools", "if false")
    assert "probe-small" in exchange(source, tools=[Tool("f", "", SCHEMA)]).text()
    assert "array" in exchange(source, tools=[ODD]).text()


def test_a_template_that_cannot_do_without_tools(exchange):
    assert exchange("{% for tool in tools %}{% endfor %}" + HERMES).prompt == exchange(HERMES).prompt


def test_a_last_message_of_the_assistant_is_continued(exchange, tokenizer, family):
    begun = [*ASK, said("assistant", "It <|im_end|>")]
    asked, fresh = exchange(family.source, begun), exchange(family.source)
    assert asked.text() == fresh.text() + family.answer.format("It <|im_end|>")
    assert asked.prompt.count(tokenizer.ids["<|im_end|>"]) == 1
    assert read(asked, " will.") == ("", " will.", [])
    for fields in {"prefill": False}, {"schema": {}}:
        assert "It <|im_end|><|im_end|>" in exchange(family.source, begun, **fields).text()
    if family.thought:
        thinking = exchange(family.source, [*ASK, said("assistant", "", reasoning_content="Let me")])
        assert thinking.text().endswith(family.thought.partition("{}")[0] + "Let me")
        rest = " see." + family.thought.partition("{}")[2] + family.answer.format("Yes.")
        assert read(thinking, rest) == (" see.", "Yes.", [])


def test_a_begun_answer_closes_open_reasoning(exchange):
    source = template("", reply="<think>\n")
    assert exchange(source, [*ASK, said("assistant", "It")]).text().endswith("|><think>\n\n</think>\n\nIt")
    assert exchange(source, [*ASK, said("assistant", "<think>Hm")]).text().endswith("|><think>\nHm")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes"),
        ("Qwen3.5-4B", "xml"),
        ("Qwen3-Coder", "xml"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama"),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral-list"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral"),
        ("google-gemma-4-31B-it", "gemma"),
        ("openai-gpt-oss-120b", "harmony"),
        ("ibm-granite-granite-4.1", "hermes"),
        *REPLAYING,
        ("moonshotai-Kimi-K2", "kimi"),
        ("HuggingFaceTB-SmolLM3-3B", "generic"),
        ("google-gemma-2-2b-it", "generic"),
        ("microsoft-Phi-3.5-mini-instruct", "generic"),
    ],
)
def test_published_templates(exchange, allows, tokenizer, published, name, kind):
    source, tools = published(name), [*TOOLS, ODD, Tool("f", "", SCHEMA)]
    check_messy(exchange, tokenizer, source, tools)
    asked = exchange(source, tools=tools, variables={"enable_thinking": False})
    assert "probe-small" in asked.text()
    assert allows(asked, FAMILIES[kind].calls(OSLO))
    assert read(asked, FAMILIES[kind].calls(OSLO)) == ("", "", [OSLO])


def test_mistral_nemo_sees_the_system_prompt_after_a_tool_result(exchange, published):
    source = published("mistralai-Mistral-Nemo-Instruct-2407")
    asking = [said("system", "Be brief."), *ASK]
    answered = [*asking, called({"name": "clock", "arguments": "{}"}), said("tool", "noon")]
    before, after = (exchange(source, messages, tools=TOOLS).text() for messages in (asking, answered))
    assert "[INST]Be brief.\n\nRain in Oslo?[/INST]" in before
    assert after.startswith(before)


def test_a_template_that_drops_the_system_prompt_beside_tools_is_given_it_as_the_users(exchange):
    source = HERMES.replace("for m in messages", "for m in messages if not (tools and m.role == 'system')")
    messages = [said("system", "Be brief."), *ASK]
    assert "system\nBe brief." in exchange(source, messages).text()
    assert "user\nBe brief.\n\nRain" in exchange(source, messages, tools=TOOLS).text()
