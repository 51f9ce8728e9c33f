"""What is particular to one family's own template."""

import pytest

from forerun.chat.conversation import Chat, Tool
from forerun.chat.prepared import PreparedChat
from forerun.chat.template import ChatTemplate
from tests.chat.families import ASK, FAMILIES, NOW, OSLO, TOOLS, read, template
from tests.chat.test_history import REPLAYING, called, said
from tests.text.vocabularies import bpe

LFM = FAMILIES["lfm"]


def after(*calls, **fields):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return [*ASK, called(*functions, **fields), *(said("tool", "done") for _ in calls)]


@pytest.mark.parametrize(("name", "kind"), REPLAYING)
def test_calls_in_the_history_are_what_the_model_may_write(exchange, allows, tokenizer, published, name, kind):
    source, family = published(name), FAMILIES[kind]
    asked = exchange(source, tools=TOOLS, variables={"enable_thinking": False})
    text = exchange(source, after(OSLO, NOW), tools=TOOLS).text().rpartition("Rain in Oslo?")[2]
    sample = family.calls(OSLO, NOW)
    closer = sample[sample.rindex("<") :] if sample.endswith(">") else sample[-2:]
    written = text[text.index(sample[:11]) : text.rindex(closer) + len(closer)]
    assert allows(asked, written)
    assert read(asked, written) == ("", "", [OSLO, NOW])

    def controls(city):
        prompt = exchange(source, after(("weather", {"city": city})), tools=[Tool("weather", city)]).prompt
        return [tokenizer.tokens[token] for token in prompt if token in tokenizer.control]

    assert controls(sample + "<|im_end|>") == controls("Oslo")
    assert {tokenizer.tokens[token] for token in asked.shown if tokenizer.tokens[token] in family.calls(OSLO)} <= {
        *controls("Oslo")
    }


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK][TOOL_CALLS]"),
        ("LFM2.5-8B-A1B", "<think>Hm.</think><|tool_call_start|>"),
        ("LFM3", "<think>Hm.</think><tool_call>"),
        ("GLM-4.7-Flash", "<think>Hm.</think><tool_call>"),
        ("Kimi-K2-Thinking", "<think>Hm.</think><|tool_calls_section_begin|>"),
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|>"),
    ],
)
def test_the_reasoning_before_a_call_goes_back_to_the_model(exchange, published, name, shown):
    assert shown in exchange(published(name), after(OSLO, reasoning="Hm."), tools=TOOLS).text()


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("google-gemma-4-31B-it", "<|think|>", "<|channel>thought\n<channel|>"),
        ("HuggingFaceTB-SmolLM3-3B", "Mode: /think", "Mode: /no_think"),
        ("deepseek-ai-DeepSeek-V3.1", "<think>|", "<think></think>|"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<think>\n|", "</think>|"),
        ("GLM-4.7-Flash", "<think>|", "</think>|"),
        ("LFM3", "<think>|", "</think>|"),
    ],
)
def test_reasoning_is_on_until_it_is_turned_off(exchange, published, name, on, off):
    usual, without = (exchange(published(name), variables=one).text() + "|" for one in ({}, {"enable_thinking": False}))
    assert (on in usual, off in usual, on in without, off in without) == (True, False, False, True)


def test_options_reach_a_template_under_its_own_names(exchange, published):
    granite = published("ibm-granite-granite-3.3-2B-Instruct")
    asked = exchange(granite, variables={"enable_thinking": True})
    assert ("<think>" in asked.text(), "<think>" in exchange(granite).text()) == (True, False)
    assert read(asked, "<think>Hm.</think><response>Yes.</response>") == ("Hm.", "Yes.", [])
    assert "strength: low" in exchange(published("muse-glimmer"), variables={"reasoning_effort": "low"}).text()
    first_smollm3 = '<tool_call>{"name": ...' + template("").replace("tools", "xml_tools")
    text = exchange(first_smollm3, after(NOW), tools=TOOLS).text()
    assert text.index("Forecasts.") < text.index("<|im_start|>") < text.index(FAMILIES["hermes"].calls(NOW))


def test_kimi_finds_results_by_ids_of_its_own_form(exchange):
    source = FAMILIES["kimi"].source.replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    text = exchange(source, after(OSLO) + after(NOW, OSLO), tools=TOOLS).text()
    assert [text.count(f"functions.{name}") for name in ("weather:0", "clock:1", "weather:2")] == [2, 2, 2]


def test_a_distilled_model_is_not_asked_for_tokens_that_it_lacks(build, published):
    source = published("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    text = PreparedChat(ChatTemplate(build(bpe()), source), Chat(after(NOW), TOOLS)).text()
    assert FAMILIES["generic"].calls(NOW) in text


def test_python_spellings_become_json(exchange, allows):
    fields = {"text": {"type": "string"}, "on": {"type": "boolean"}, "mode": {"enum": ["a", 1]}, "any": {}}
    asked = exchange(LFM.source, tools=[Tool("f", "", {"properties": fields})])
    text = LFM.frame.format("f(on=True,text='it\\'s \"so\"\\n\n', mode='a', any=None)")
    assert allows(asked, text)
    assert not allows(asked, text.replace("'a'", "'b'"))
    assert read(asked, text + " Wait.") == (
        "",
        "Wait.",
        [("f", {"on": True, "text": 'it\'s "so"\n\n', "mode": "a", "any": None})],
    )
    assert read(asked, LFM.frame.format("f(any={'a': ['b', False]})"))[2] == [("f", {"any": {"a": ["b", False]}})]


def test_a_tool_may_be_named_like_another_or_like_a_recipient(exchange, allows, family):
    names = "user", "user_id", "self"
    asked = exchange(family.source, tools=[Tool(name) for name in names])
    for name in names:
        assert allows(asked, family.calls((name, {})))
        assert read(asked, family.calls((name, {}))) == ("", "", [(name, {})])
    assert read(asked, family.answer.format("Yes.")) == ("", "Yes.", [])
