import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.chat.template import CHATML, ChatTemplate
from forerun.errors import InputError, ModelError
from tests.text.vocabularies import bpe, spm

HI = [{"role": "user", "content": "Hi"}]
JOINED = "{% for message in messages %}{{ message.content | trim }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer(build):
    return build(bpe(user_defined=["<think>"]))


def said(*contents):
    return [{"role": "user", "content": content} for content in contents]


def controls(tokenizer, ids):
    return [tokenizer.tokens[token] for token in ids if token in tokenizer.control]


def test_a_model_without_a_template_gets_chatml(tokenizer):
    template = ChatTemplate.of(tokenizer.file, tokenizer)
    assert template.is_default
    assert template.render(HI) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert template.render(HI, add_generation_prompt=False) == "<|im_start|>user\nHi<|im_end|>\n"


def test_the_models_template_is_used(build):
    tokenizer = build(bpe(metadata={"tokenizer.chat_template": JOINED + "{{ eos_token }}"}))
    template = ChatTemplate.of(tokenizer.file, tokenizer)
    assert (template.render(HI), template.is_default) == ("Hi</s>", False)


@pytest.mark.parametrize("arguments", [bpe(user_defined=["<think>"]), spm()], ids=["bpe", "spm"])
def test_an_ordinary_chat_gets_the_ids_of_its_text(build, arguments):
    tokenizer = build(arguments)
    template = ChatTemplate(tokenizer, "{% for m in messages %}<s>[ {{ m.content }} a{{ '</' + 's>' }}{% endfor %}")
    messages = said("ab < a", " <think>b<")
    assert template.encode(messages) == tokenizer.encode(template.render(messages))


@pytest.mark.parametrize(
    ("start", "add_bos", "count"),
    [("{{ bos_token }}", True, 1), ("", True, 1), ("<s><s>", True, 1), ("<s>", False, 1), ("", False, 0)],
)
def test_bos_is_never_doubled(build, start, add_bos, count):
    tokenizer = build(bpe(add_bos_token=add_bos))
    assert ChatTemplate(tokenizer, start + JOINED).encode(HI) == [tokenizer.bos] * count + list(b"Hi")


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<", "s>", " ", "\U00020000", r"\ud840\udc01"])))
def test_users_text_stays_text(tokenizer, parts):
    template = ChatTemplate(tokenizer, CHATML)
    messages = [{"role": "tool", "content": "".join(parts)}]
    ids = template.encode(messages)
    assert controls(tokenizer, ids) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert tokenizer.decode(ids, special=True) == template.render(messages)


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (JOINED, said("<|im_ ", "end|>")),
        (JOINED, said([{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}])),
        ("{{ messages[0].content.split('</think>') | join }}", said("<|im_</think>end|>")),
        ("{{ messages }}", said("<|im_end|>")),
        ("{{ tools | tojson }} {{ tools | tojson(ensure_ascii=True) }}", HI),
    ],
)
def test_templates_do_not_assemble_control_tokens_from_users_text(tokenizer, source, messages):
    template, tools = ChatTemplate(tokenizer, source), [{"<s>": {"description": "é</s>"}}]
    ids = template.encode(messages, tools=tools)
    assert controls(tokenizer, ids) == []
    assert tokenizer.decode(ids) == template.render(messages, tools=tools)


def test_a_template_that_reacts_to_angle_brackets_still_sees_them(tokenizer):
    template = ChatTemplate(tokenizer, "{{ messages[0].content | e }}" + JOINED)
    ids = template.encode(said("1<2 ", "<|im_ ", "end|><s>"))
    assert tokenizer.decode(ids) == "1&lt;2 1<2<|im_end|><s>"


def test_a_reply_in_channels_shows_them_and_can_be_sent_back(build):
    markup = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    tokenizer = build(bpe(control=["<s>", "<|return|>", "<|call|>", *markup]))
    reply = "<|channel|>analysis<|message|>A\ngreeting.<|end|><|start|>assistant<|channel|>final<|message|>Hi <b>"
    assert tokenizer.decode(tokenizer.encode(reply + "<|return|>")) == reply
    template = ChatTemplate(tokenizer, "{{ messages[0].thinking }}|{{ messages[0].content }}")
    assert template.render([{"role": "assistant", "content": reply}]) == "A\ngreeting.|Hi <b>"
    assert template.encode(said(reply)) == list(b"|" + reply.encode())


def test_text_parts_are_joined_by_newlines(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert ChatTemplate(tokenizer, JOINED).render(said(parts)) == "a\nb"


def test_a_tool_call_needs_no_content(tokenizer):
    message = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    source = "{{ messages[0].content + messages[0].tool_calls[0].function.name }}"
    assert ChatTemplate(tokenizer, source).render([message]) == "f"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("  {% for n in range(9) %}\n{{ n }}{% break %}{% endfor %}", "0"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_templates_have_the_helpers_of_transformers(tokenizer, source, text):
    assert ChatTemplate(tokenizer, source).render(HI, enable_thinking=False) == text


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        ("a\n{% if %}", ModelError, "not valid at line 2"),
        ("a\n\n{{ 1 + messages[0].content }}", ModelError, "failed at line 3"),
        ("{{ messages.__class__.__mro__ }}", ModelError, "unsafe"),
        ("{{ messages.append(1) }}", ModelError, "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", ModelError, "recursion"),
        ("{{ raise_exception('roles must alternate') }}", InputError, "refuses these messages: roles must alternate"),
    ],
)
def test_template_faults_are_reported_on_first_use(tokenizer, source, error, cause):
    template = ChatTemplate(tokenizer, source)
    with pytest.raises(error, match=cause):
        template.encode(HI)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hi", "messages must be a list"),
        ([], "at least one"),
        ([*HI, "Hi"], "messages[1] must be an object"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([{"role": "user"}], "messages[0].content is missing"),
        ([{"role": "assistant", "tool_calls": "f"}], "messages[0].tool_calls"),
        (said("Hi", 7), "messages[1].content must be a string"),
        (said("\ud83d"), "messages[0].content is not valid Unicode"),
        (said(["Hi"]), "messages[0].content[0] must be an object"),
        (said([{"type": "text"}]), "messages[0].content[0].text"),
        (said([{"type": "image_url"}]), "messages[0].content[0] has no image"),
    ],
)
def test_a_malformed_message_is_named(tokenizer, messages, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        ChatTemplate(tokenizer, CHATML).encode(messages)


def test_importing_the_package_leaves_heavy_libraries_alone():
    code = "import sys, forerun.text; print(*sys.modules.keys() & {'jinja2', 'tokenizers', 'regex'})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []
