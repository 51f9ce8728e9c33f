"""The official clients, and a framework built on one, run unchanged."""

import anthropic
import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "Answer in one sentence: what is the capital of France?"}]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    is_capital: bool


@pytest.fixture(scope="module")
def gpt(smollm_server):
    # With this, the client checks each reply against its own models.
    with openai.OpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def claude(smollm_server):
    with anthropic.Anthropic(base_url=smollm_server.url, api_key="none", _strict_response_validation=True) as client:
        yield client


@pytest.fixture(scope="module")
def answer(gpt):
    reply = gpt.chat.completions.create(model="any", messages=QUESTION, temperature=0, max_tokens=40)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.timings["predicted_n"]
    return reply.choices[0].message.content


def test_chat_streams_what_it_would_answer(gpt, answer):
    options = {"temperature": 0, "logprobs": True, "top_logprobs": 3, "stream_options": {"include_usage": True}}
    with gpt.chat.completions.stream(model="any", messages=QUESTION, n=2, **options) as stream:
        whole = stream.get_final_completion()
    assert [choice.message.content for choice in whole.choices] == [answer] * 2
    *scores, end = whole.choices[1].logprobs.content
    assert ("".join(score.token for score in scores), end.token) == (answer, "<|im_end|>")
    assert all(score.logprob == score.top_logprobs[0].logprob > score.top_logprobs[2].logprob for score in scores)
    assert whole.usage.completion_tokens == 2 * (len(scores) + 1)
    assert whole.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_completions_and_models(gpt):
    options = {"model": gpt.models.list().data[0].id, "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": [" 7"]}
    assert gpt.completions.create(**options).choices[0].text == " 5, 6,"
    assert gpt.completions.create(**options | {"prompt": ["1, 2, 3, 4,", "3, 4, 5,"]}).choices[1].text == " 6,"
    assert gpt.models.retrieve(options["model"]).owned_by == "forerun"
    with openai.OpenAI(base_url=gpt.base_url, api_key="none") as lenient:  # its model of a chunk wants a finish reason
        assert (
            "".join(chunk.choices[0].text for chunk in lenient.completions.create(**options, stream=True)) == " 5, 6,"
        )


def test_responses(gpt, answer):
    assert gpt.responses.create(model="any", input=QUESTION[0]["content"], temperature=0).output_text == answer
    with gpt.responses.stream(model="any", input=QUESTION, temperature=0, top_logprobs=1) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        first = stream.get_final_response()
    assert "".join(deltas) == first.output_text == answer
    assert "".join(score.token for score in first.output[0].content[0].logprobs) == answer
    history = [*QUESTION, *first.output, {"role": "user", "content": [{"type": "input_text", "text": "And Spain?"}]}]
    second = gpt.responses.create(model="any", input=history, temperature=0, max_output_tokens=3)
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_structured_output_parses(gpt, claude):
    cities = [
        gpt.chat.completions.parse(model="any", messages=QUESTION, response_format=City).choices[0].message.parsed,
        gpt.responses.parse(model="any", input=QUESTION, text_format=City).output_parsed,
    ]
    assert all(isinstance(city, City) for city in cities)
    shape = {"format": {"type": "json_schema", "schema": City.model_json_schema()}}
    assert City.model_validate_json(
        claude.messages.create(model="any", messages=QUESTION, max_tokens=99, output_config=shape).content[0].text
    )


def test_messages(claude, answer):
    options = {"model": "any", "messages": QUESTION, "max_tokens": 40, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**options)
    assert (whole.content[0].text, whole.stop_reason) == (answer, "end_turn")
    counted = claude.messages.count_tokens(model="any", messages=QUESTION).input_tokens
    assert counted == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    with claude.messages.stream(**options, stop_sequences=["Paris"]) as stream:
        assert "".join(stream.text_stream) == answer.partition("Paris")[0]
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "Paris")
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    assert claude.messages.create(**options | {"max_tokens": 2}, system=system).stop_reason == "max_tokens"


def test_each_client_understands_its_errors(gpt, claude):
    with pytest.raises(openai.BadRequestError, match="top_p") as caught:
        gpt.chat.completions.create(model="any", messages=QUESTION, top_p=3)
    assert caught.value.type == "invalid_request_error"
    with pytest.raises(anthropic.BadRequestError, match=r"it has 3\d\d\d tokens.* is 2048") as caught:
        claude.messages.create(model="any", messages=[{"role": "user", "content": "a " * 3000}], max_tokens=1)
    assert caught.value.body["type"] == "error"


def test_langchain(smollm_server, answer):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{smollm_server.url}/v1", api_key="none", model="any", temperature=0)
    assert model.invoke(QUESTION).content == "".join(chunk.content for chunk in model.stream(QUESTION)) == answer
    assert isinstance(model.with_structured_output(City).invoke(QUESTION), City)
