"""Tools, reasoning and schemas through the official clients."""

import json
import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.chat.families import template

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
STEADY = {"model": "any", "temperature": 0}


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: Literal["Oslo", "Lima"]


class Lamp(pydantic.BaseModel):
    """Switches the lamp."""

    on: bool


TOOLS = [openai.pydantic_function_tool(tool) for tool in (Weather, Lamp)]


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture(scope="module")
def gpt(smollm_server):
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", _strict_response_validation=True) as client:
        yield client


def test_the_named_tool_is_called_though_the_prompt_suits_another(gpt):
    request = {"messages": QUESTION, "tools": TOOLS, "tool_choice": named("Lamp"), "max_tokens": 80, **STEADY}
    choice = gpt.chat.completions.parse(**request).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Lamp)
    with gpt.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function == call.function

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    history = [*QUESTION, choice.message, result]
    assert gpt.chat.completions.create(messages=history, tools=TOOLS, max_tokens=1, **STEADY).usage.completion_tokens


def test_responses(gpt):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    request = {"input": QUESTION, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False, **STEADY}
    with gpt.responses.stream(max_output_tokens=80, **request) as stream:
        (call,) = stream.get_final_response().output
    assert {"Weather": Weather, "Lamp": Lamp}[call.name].model_validate_json(call.arguments)


def test_anthropic(smollm_server):
    tools = [{"name": "Weather", "description": Weather.__doc__, "input_schema": Weather.model_json_schema()}]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    request = {"model": "any", "tools": tools, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=smollm_server.url, api_key="none", _strict_response_validation=True) as claude:
        with claude.messages.stream(messages=QUESTION, tool_choice=choice, max_tokens=80, **request) as stream:
            message = stream.get_final_message()
        (use,) = message.content
        assert (message.stop_reason, use.name, use.input) == ("tool_use", "Weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
        history = [*QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert claude.messages.create(messages=history, max_tokens=1, **request).stop_reason == "max_tokens"


def test_langchain(smollm_server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", max_tokens=80, **STEADY)
    (call,) = model.bind_tools([Weather, Lamp], tool_choice="Weather").invoke(QUESTION).tool_calls
    assert Weather(**call["args"])
    assert isinstance(model.with_structured_output(Weather, method="function_calling").invoke(QUESTION), Weather)


def test_prefill(gpt):
    begun = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert gpt.chat.completions.create(messages=begun, max_tokens=1, **STEADY).choices[0].message.content == " Paris"


def test_a_schema_gives_valid_output_or_names_the_keyword(server):
    def post(schema, **fields):
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        body = {"messages": QUESTION, "response_format": wanted, "max_tokens": 200, "seed": 1}
        return server.post("/v1/chat/completions", json=body | fields)

    def answer(schema, **fields):
        return json.loads(post(schema, **fields).json()["choices"][0]["message"]["content"])

    assert re.fullmatch(r"[0-9]{4}", answer({"type": "string", "pattern": r"^\d{4}$"}))
    nested = answer({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, logit_bias={"]": 3})
    assert re.fullmatch(r"\[+\]+", json.dumps(nested))
    refusal = post({"type": "string", "pattern": "(a"})
    assert refusal.status_code == 400
    assert "pattern" in refusal.json()["error"]["message"]


def test_reasoning_comes_apart(serve, tiny):
    server = serve(tiny(), "-t", 1, "--cache-ram", 16, "--chat-template", template("", reply="<think>"))
    # The model is random, so it is led through the closing marker: each letter once, in order.
    letters = {letter: 500 - 50 * at for at, letter in enumerate("q</think>")}
    steering = {"logit_bias": letters, "presence_penalty": 1000, "repeat_last_n": 9, "temperature": 0}
    begun = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "0123456789"}]
    reply = server.ask("/v1/chat/completions", messages=begun, max_tokens=10, **steering)["choices"][0]["message"]
    assert reply["reasoning_content"] == "q"
    assert "think" not in reply["content"]


def test_the_older_functions_field_gives_a_function_call(serve, tiny):
    server = serve(tiny(), "-c", 2048)
    clock = {"name": "clock", "parameters": {"properties": {"zone": {"enum": ["UTC"]}}, "required": ["zone"]}}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    asked = {"messages": QUESTION, "functions": [clock], "function_call": {"name": "clock"}, **STEADY}
    (choice,) = client.chat.completions.create(**asked).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments), choice.message.tool_calls) == ("clock", {"zone": "UTC"}, None)
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    assert "".join(one.delta.function_call.arguments for one in chunks if one.delta.function_call) == call.arguments
    assert choice.finish_reason == chunks[-1].finish_reason == "function_call"

    history = [*QUESTION, choice.message.model_dump(), {"role": "function", "name": "clock", "content": "noon"}]
    prompt = server.ask("/apply-template", messages=history, functions=[clock])["prompt"]
    assert prompt.index('"clock"') < prompt.index('{"zone": "UTC"}') < prompt.index("noon")


def test_a_forced_call_that_is_cut_short_gives_no_text(server):
    forced = {"tools": [{"name": "clock", "input_schema": {}}], "tool_choice": {"type": "any"}}
    for limit in 1, 5, 15:
        reply = server.ask("/v1/messages", messages=QUESTION, max_tokens=limit, **forced)
        assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
