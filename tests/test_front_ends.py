"""One conversation gives one prompt and one reply, whichever way it comes in."""

import base64
import io
import json

import pytest

from forerun import LLM
from forerun.api.choice import Choice
from tests.batch.files import row, write
from tests.chat.families import ALTERNATING, FAMILIES, template
from tests.server.conftest import serving
from tests.vision_checkpoints import picture

HERMES = FAMILIES["hermes"].source.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Forecasts.", "parameters": SCHEMA}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def image():
    picture(50, 30).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


SYSTEM, ASK = said("system", "Be brief."), said("user", "Rain in <|im_end|> Oslo?")
# The template, the messages, and what the prompt must show.
CASES = {
    "tools": (
        HERMES,
        [SYSTEM, ASK, said("assistant", "", tool_calls=[CALL]), said("tool", "Dry.", tool_call_id="call_1")],
        "Forecasts.",
    ),
    "reasoning": (
        HERMES.replace("assistant\n", "assistant\n<think>\n"),
        [ASK, said("assistant", "No.", reasoning_content="Let me see."), said("user", "Sure?")],
        "Let me see.No.",
    ),
    "image": (None, [said("user", [image(), {"type": "text", "text": "What?"}])], "What?"),
    "no system role": (template("", check=ALTERNATING), [SYSTEM, ASK], "user\nBe brief.\n\nRain"),
    "final assistant message": (HERMES, [ASK, said("assistant", "It will")], "assistant\nIt will"),
}


def as_anthropic(messages):
    def blocks(message):
        if message["role"] == "tool":
            return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
        found = [{"type": "thinking", "thinking": text} for text in [message.get("reasoning_content")] if text]
        for part in parts_of(message):
            data = part["type"] == "image_url" and part["image_url"]["url"].partition(",")[2]
            found.append({"type": "image", "source": {"type": "base64", "data": data}} if data else part)
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            found.append({"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)})
        return found

    turns = [said(one["role"].replace("tool", "user"), blocks(one)) for one in messages if one["role"] != "system"]
    return {"messages": turns} | ({"system": messages[0]["content"]} if messages[0]["role"] == "system" else {})


def as_responses(messages):
    def items(message):
        if message["role"] == "tool":
            yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            return
        if thought := message.get("reasoning_content"):
            yield {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
        parts = [
            part if part["type"] == "text" else {"type": "input_image", "image_url": part["image_url"]["url"]}
            for part in parts_of(message)
        ]
        if parts:
            yield said(message["role"], parts)
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}

    return {"input": [item for message in messages for item in items(message)]}


def parts_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) and content else content or []


@pytest.mark.parametrize("case", CASES)
def test_every_front_end_gives_the_same_prompt_and_tokens(forerun, tiny, sighted, tmp_path, monkeypatch, case):
    source, messages, shown = CASES[case]
    model, flags = (tiny(), ["--chat-template", source]) if source else (sighted(), [])
    tools, options = [TOOL] * (case == "tools"), {"seed": 7, "max_tokens": 24}
    choices, make = [], Choice.__init__
    monkeypatch.setattr(Choice, "__init__", lambda self, *given: choices.append(self) or make(self, *given))
    seen = {}

    def note(name):
        seen[name] = choices[-1].prompt.ids, choices[-1].request.output
        choices.clear()

    bodies = {
        "/v1/chat/completions": {"messages": messages, "tools": [{"function": one} for one in tools]},
        "/v1/responses": as_responses(messages) | {"tools": tools},
        "/v1/messages": as_anthropic(messages) | {"tools": [one | {"input_schema": SCHEMA} for one in tools]},
    }
    llm = LLM(model, chat_template=source)
    reply = llm.chat(messages, tools=tools, **options)
    note("LLM")
    with serving(model, *flags) as server:
        for path, body in bodies.items():
            server.ask(path, **body, **options)
            note(path)
    for path in "/v1/chat/completions", "/v1/responses":
        write(tmp_path / "in", [row("a", path, **bodies[path], **options)])
        assert forerun("batch", model, *flags, "-i", tmp_path / "in", "-o", tmp_path / path[4:8]).returncode == 0
        note(f"batch {path}")
    (tmp_path / "messages").write_text(json.dumps(messages))
    (tmp_path / "tools").write_text(json.dumps(tools))
    files = "--messages", tmp_path / "messages", "--tool-file", tmp_path / "tools"
    assert forerun("run", model, *flags, *files, "-s", 7, "-n", 24).stdout.startswith(reply.text)
    note("run")

    assert seen == dict.fromkeys(seen, seen["LLM"])
    prompt, tokens = seen["LLM"]
    assert (len(seen), tokens) == (7, reply.tokens)
    assert shown in llm.detokenize([token for token in prompt if token >= 0], special=True)
    assert (min(prompt) < 0, bool(reply.reasoning)) == (case == "image", case == "reasoning")
