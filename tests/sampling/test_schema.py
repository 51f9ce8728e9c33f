import json

import pytest

from forerun.sampling.grammar import Grammar
from forerun.sampling.options import SamplingOptions
from tests.text.vocabularies import bpe

RIVER = {"properties": {"river": {"enum": ["Po"]}}, "required": ["river"]}
PO = {"river": "Po"}


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (RIVER, [PO], [7, "Po", {}]),
        ({"required": ["river"]}, [PO], [7, {}]),
        ({"additionalProperties": {"type": "string"}}, [PO], [7]),
        ({"items": RIVER}, [[PO]], [7, [7]]),
        ({"prefixItems": [{"minLength": 1}]}, [["a"]], [7, [7]]),
        ({"pattern": "^a$"}, ["a"], [7]),
        ({"maxLength": 1}, ["a"], [7]),
        ({"format": "date"}, ["2024-01-02"], [7]),
        ({"properties": {"at": {"$ref": "#/$defs/r"}}, "$defs": {"r": RIVER}}, [{"at": PO}], [{"at": 7}]),
        ({"$ref": "#/components/r", "components": {"r": RIVER}}, [PO], [7]),
        ({"anyOf": [RIVER, {"type": "null"}]}, [PO, None], [7]),
        ({"allOf": [RIVER, {"description": "a"}]}, [PO], [7]),
        (RIVER | {"anyOf": [{"required": ["river"]}]}, [PO], [7]),
        ({"minimum": 1, "additionalProperties": True}, [7, "a"], [0]),
        ({"enum": [7, "a"], "maxLength": 1}, [7, "a"], ["b"]),
        ({"type": ["string", "null"], "allOf": [{"minLength": 1}]}, ["a", None], [7]),
        ({"maxLength": 1, "anyOf": [{"type": "string"}, {"type": "null"}]}, ["a", None], ["ab"]),
        ({"const": {"items": 1}}, [{"items": 1}], [7]),
    ],
)
def test_a_missing_type_follows_from_the_keywords(build, schema, accepted, rejected):
    tokenizer = build(bpe())

    def accepts(value):
        grammar = Grammar(SamplingOptions(json_schema=schema), tokenizer)
        for token in [*tokenizer.encode(json.dumps(value)), tokenizer.eos]:
            if not grammar.allows(token):
                return False
            grammar.accept(token)
        return True

    assert list(filter(accepts, accepted + rejected)) == accepted
