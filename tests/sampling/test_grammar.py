import json
import re

import jsonschema
import pytest

from forerun import LLM, InputError

SHORT = {"type": "string", "maxLength": 12}
COUNT = {"type": "integer", "minimum": -5, "maximum": 300}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    record(name=SHORT, age=COUNT),
    record(on={"type": "boolean"}, nothing={"type": "null"}, inner=record(größe=COUNT)),
    {"enum": ["red", "grün", 3, None]},
    {"type": "array", "items": COUNT, "minItems": 2, "maxItems": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [record(a=SHORT), record(b=COUNT)]},
    {"type": "array", "prefixItems": [SHORT, {"const": 7}], "items": False, "minItems": 2},
    record(day={"type": "string", "format": "date"}),
    {"$defs": {"point": record(x=COUNT, y=COUNT)}, **record(start={"$ref": "#/$defs/point"})},
    record(a=COUNT, b=SHORT) | {"required": ["b"]},
]


@pytest.fixture(scope="module")
def llm(smollm):
    return LLM(smollm)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_sampled_outputs_validate(llm, schema):
    prompts = [f"Record {number} as JSON: " for number in range(10)]
    for out in llm.generate(prompts, json_schema=schema, temperature=1.2, seed=5, max_tokens=200):
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.text), schema)


def test_a_grammar_is_followed_by_a_model_that_knows_nothing(tiny):
    grammar = 'root ::= item ("," item){2}\nitem ::= [α-ω]{2} | "(" [0-9] ")"'
    for seed in range(10):
        text = LLM(tiny()).generate("a", grammar=grammar, seed=seed).text
        assert re.fullmatch(r"(([α-ω]{2}|\(\d\)),){3}", text + ",")


def test_a_grammar_that_cannot_go_on_says_so(tiny):
    with pytest.raises(InputError, match="allows no token"):
        LLM(tiny()).generate("a", grammar='root ::= "x"', ignore_eos=True)
