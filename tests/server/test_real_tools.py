"""Published models that were trained on tools call one of their own accord, and use its result."""

import json
import shutil

import openai
import pytest

from forerun import LLM

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Oslo right now?"}
STEADY = {"model": "any", "temperature": 0, "max_tokens": 400}


@pytest.fixture
def client_of(serve, download, tmp_path, monkeypatch):
    def start(name):
        download(name)  # to skip where nothing can be fetched
        LLM(f"{name}:Q8_0", n_ctx=64).close()  # converting can take longer than a server is given to start
        url = serve(f"{name}:Q8_0", "-c", 2048).url
        return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)

    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    yield start
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def check_a_call_and_its_result(client, **options):
    request = {"tools": [{"type": "function", "function": WEATHER}], **STEADY, **options}
    with client.chat.completions.stream(messages=[QUESTION], **request) as stream:
        choice = stream.until_done().current_completion_snapshot.choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"temperature_celsius": 17, "sky": "cloudy"}'}
    answer = client.chat.completions.create(messages=[QUESTION, choice.message, result], **request).choices[0]
    assert (answer.finish_reason, "17" in answer.message.content) == ("stop", True)
    assert "think>" not in answer.message.content


@pytest.mark.slow
def test_granite_calls_a_tool(client_of):
    with client_of("ibm-granite/granite-4.0-350m") as client:
        check_a_call_and_its_result(client)


@pytest.mark.large
def test_smollm3_thinks_and_calls_a_tool(client_of):
    with client_of("HuggingFaceTB/SmolLM3-3B") as client:
        question = {"role": "user", "content": "What is 2 + 3? Be very brief."}
        message = client.chat.completions.create(messages=[question], **STEADY).choices[0].message
        assert message.reasoning_content
        assert "5" in message.content
        assert "think>" not in message.reasoning_content + message.content
        check_a_call_and_its_result(client, reasoning_effort="none")
        check_a_call_and_its_result(client)
