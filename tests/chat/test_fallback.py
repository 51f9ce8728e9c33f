"""Models whose files have no chat template."""

import pytest

from forerun import LLM
from forerun.api.choice import Choice
from forerun.chat.conversation import Tool
from forerun.chat.families import family_source, template_source
from forerun.chat.template import ChatTemplate
from forerun.formats.gguf import GGUFFile
from tests.chat.families import ASK, CLOCK, TOOLS
from tests.chat.test_history import MESSY, ODD, SCHEMA, called, check_messy, said
from tests.edited_models import edited
from tests.server.conftest import serving
from tests.text.vocabularies import bpe

GEMMA3 = ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"]
GEMMA4 = ["<bos>", "<eos>", "<|turn>", "<turn|>"]
LLAMA3 = ["<s>", "<|end_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
SMOLLM3 = [*LLAMA3, "<|im_start|>", "<|im_end|>"]
MISTRAL = ["<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[ARGS]"]
FIRST = 259  # the id of the first control token

PLACE = {"type": "object", "description": "Where.", "properties": {"y": {"type": "number"}}, "required": ["y"]}
FIELDS = {
    "Zone": {"type": "string", "enum": ["b", "a"], "nullable": True},
    "at": PLACE,
    "via": {"type": "array", "description": "Stops.", "items": PLACE},
    "tags": {"type": "array", "items": {"type": "string", "enum": ["x"]}},
}
TYPED = [Tool("go", "Travels.", {"type": "object", "properties": FIELDS, "required": ["at"]}), Tool("clock")]
GO = {"name": "go", "arguments": {"via": [{"y": 1.5}], "at": {"y": 2}, "Zone": "a", "fast": True}}
TALK = [said("system", " Be brief. "), said("user", " Hi\n"), said("assistant", "Hello. ", reasoning="Hm."), *ASK]
ROUND = [called(GO, {"name": "clock"}, reasoning="First this."), said("tool", " Gone. "), said("tool", "noon")]


@pytest.mark.parametrize(
    ("control", "keys", "title", "family", "converses"),
    [
        (GEMMA3, {"eos_token_ids": [FIRST + 1, FIRST + 3]}, "", "gemma3", True),
        (GEMMA3, {"add_padding_token": False}, "", "gemma3", True),
        (GEMMA3, {}, "Gemma 3 4b It", "gemma3", True),
        (GEMMA3, {}, "Gemma 3 4b", "gemma3", False),
        (GEMMA3, {"eos_token_ids": [FIRST + 1, FIRST + 3]}, "gemma-3-4b-pt", "gemma3", False),
        (GEMMA4, {"eos_token_ids": [FIRST + 1, FIRST + 3]}, "", "gemma4", True),
        (GEMMA4, {"add_padding_token": False}, "", "gemma4", False),
        (["<s>", "<|return|>", "<|call|>", "<|channel|>"], {}, "", "gpt-oss", True),
        (LLAMA3, {}, "Meta-Llama-3-8B", "llama3", False),
        (SMOLLM3, {"eos_token_id": FIRST + 2}, "", "llama3", True),
        (SMOLLM3, {"eos_token_id": FIRST + 6}, "", "chatml", False),
        (SMOLLM3, {"eos_token_id": FIRST + 6}, "Small Chat", "chatml", True),
        (MISTRAL, {}, "Mistral Small 3.2 24B Instruct 2506", "mistral-v7-tekken", True),
        (MISTRAL, {}, "Ministral 3 8B Base", "mistral-v7-tekken", False),
        (["<s>", "</s>"], {}, "Some Instruct", "chatml", False),
    ],
)
def test_the_vocabulary_tells_the_format_but_not_that_a_model_chats(build, control, keys, title, family, converses):
    tokenizer = build(bpe(control=control, metadata={"general.name": title or None}, **keys))
    template = ChatTemplate.of(tokenizer.file, tokenizer)
    assert (template.source, not template.is_default) == (template_source(family), converses)
    assert ChatTemplate.of(tokenizer.file, tokenizer, "{{ 1 }}").render(ASK) == "1"


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize(
    "messages", [ASK, TALK, TALK + ROUND, TALK + ROUND * 2, [*TALK, *ROUND, said("assistant", "Done."), *ASK]]
)
@pytest.mark.parametrize("tools", [[], TYPED])
def test_gemma_4_gets_its_publishers_prompts(exchange, published, messages, tools, thinking):
    ours, theirs = (
        exchange(source, messages, tools=tools, variables=thinking)
        for source in (template_source("gemma4"), published("google-gemma-4-31B-it"))
    )
    assert (ours.text(), ours.constraints) == (theirs.text(), theirs.constraints)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt-oss", "mistral-v7-tekken"])
def test_any_history_and_schema_will_do(exchange, tokenizer, name):
    source, tools = template_source(name), [*TOOLS, ODD, Tool("f", "", SCHEMA)]
    check_messy(exchange, tokenizer, source, tools)
    text = exchange(source, MESSY, tools=tools).text()
    assert "probe-small" in text
    assert text.count("<|turn>") == text.count("<turn|>") + (name == "gemma4")


@pytest.mark.parametrize("variables", [{}, {"reasoning_effort": "low"}])
@pytest.mark.parametrize("messages", [ASK, TALK + ROUND, [*TALK, *ROUND, said("assistant", "Done."), *ASK, *ROUND]])
def test_gpt_oss_gets_its_publishers_prompts(exchange, published, messages, variables):
    fields = {
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "How."},
        "days": {"type": "integer", "default": 1},
        "tags": {"type": "array", "items": {"type": "string"}, "nullable": True},
    }
    for tools in [], [Tool("go", "Travels.", {"type": "object", "properties": fields, "required": ["tags"]}), CLOCK]:
        ours, theirs = (
            exchange(source, messages, tools=tools, variables=variables)
            for source in (template_source("gpt-oss"), published("openai-gpt-oss-120b"))
        )
        assert (ours.text(), ours.constraints) == (theirs.text(), theirs.constraints)


def test_the_small_gemma_4_gets_no_empty_thought(build):
    tokenizer = build(bpe(control=GEMMA4, architecture="g", metadata={"g.embedding_length_per_layer_input": 256}))
    template = ChatTemplate.of(tokenizer.file, tokenizer)
    assert template.render(ASK, enable_thinking=False) == "<bos><|turn>user\nRain in Oslo?<turn|>\n<|turn>model\n"
    assert family_source(template.source) == template_source("gemma4")


def test_gemma_3_gets_its_publishers_prompts(exchange, published, tokenizer):
    source, history = template_source("gemma3"), [said("system", "Be brief."), said("user", "Hi"), *TALK[2:], *ROUND]
    for messages in ASK, TALK[1:], history:
        assert exchange(source, messages).text() == exchange(published("google-gemma-2-2b-it"), messages).text()
    expected = "<s><start_of_turn>user\n Be brief. \n\nHi<end_of_turn>\n<start_of_turn>model\n"
    assert ChatTemplate(tokenizer, source).render(TALK[:2]) == expected


@pytest.mark.parametrize("name", ["unsloth-mistral-Devstral-Small-2507", "mistralai-Ministral-3-14B-Reasoning-2512"])
def test_mistral_gets_its_publishers_prompts(exchange, published, name):
    messages = [{key: one for key, one in message.items() if key != "reasoning"} for message in TALK + ROUND]
    for tools in [], TYPED:
        ours = exchange(template_source("mistral-v7-tekken"), messages, tools=tools)
        assert ours.text() == exchange(published(name), messages, tools=tools).text()


@pytest.mark.parametrize("title", ["tiny-it", "tiny-pt"])
def test_only_a_chat_model_is_given_a_prompt_as_a_message(tiny, tmp_path, forerun, monkeypatch, title):
    tokens = GGUFFile(tiny()).get("tokenizer.ggml.tokens", list)
    respelled = {"<|im_start|>": "<start_of_turn>", "<|im_end|>": "<end_of_turn>"}
    keys = {"tokenizer.ggml.tokens": [respelled.get(token, token) for token in tokens], "tokenizer.chat_template": None}
    model = edited(tiny(), tmp_path / "model.gguf", keys | {"general.name": title})
    prompts, make = [], Choice.__init__
    monkeypatch.setattr(Choice, "__init__", lambda self, *given: make(self, *given) or prompts.append(self.prompt.ids))
    assert forerun("run", model, "-p", "Rain in Oslo?", "-n", 1).returncode == 0
    with LLM(model) as llm, serving(model) as server:
        llm.chat(ASK, max_tokens=1)
        server.ask("/v1/chat/completions", messages=ASK, max_tokens=1)
        run, library, served = (llm.detokenize(prompt, special=True) for prompt in (prompts[0], *prompts[-2:]))
    assert library == served
    assert served.endswith("<start_of_turn>user\nRain in Oslo?<end_of_turn>\n<start_of_turn>model\n")
    assert run == (served if title == "tiny-it" else "Rain in Oslo?")


@pytest.mark.parametrize(
    ("name", "family"),
    [("openai-gpt-oss-120b", "gpt-oss"), ("unsloth-mistral-Devstral-Small-2507", "mistral-v7-tekken")],
)
def test_without_jinja_a_model_keeps_its_own_family(published, name, family):
    source = template_source(family)
    assert family_source(published(name)) == family_source(source) == source
