"""GBNF grammars and JSON schemas, through llguidance."""

import json
import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import llguidance
import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.owners import cached_for_each_owner
from forerun.sampling.gbnf import to_lark
from forerun.sampling.options import SamplingOptions
from forerun.sampling.schema import closed
from forerun.text import Tokenizer

_log = logging.getLogger(__name__)

_MOST_CHARACTERS = 1 << 20
# Whitespace is bounded, or a model can pad for ever.
_JSON_DEFAULTS: Any = {"whitespace_pattern": r" ?|\n[ \t]{0,20}", "coerce_one_of": True}
# With a lexeme for each character, one mask can take the parser through the whole vocabulary.
_LIMITS = llguidance.LLParserLimits(step_max_items=50_000_000, max_items_in_row=50_000)

_vocabularies: WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer] = WeakKeyDictionary()


def compile_grammar(options: SamplingOptions, tokenizer: Tokenizer | None = None) -> str:
    """The options' grammar or schema in llguidance's own form. Without a tokenizer, that is good only as a check."""
    if grammar := options.get("grammar"):
        return _validated(llguidance.LLMatcher.grammar_from_lark(_lark(grammar, tokenizer)), "grammar")
    try:
        _check_size(text := json.dumps(options.get("json_schema"), allow_nan=False), "JSON schema")
        compiled = llguidance.LLMatcher.grammar_from_json_schema(closed(text), defaults=_JSON_DEFAULTS)
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid: {_one_line(str(error))}") from None
    return _validated(compiled, "JSON schema")


def schema_rule(schema: Mapping[str, Any]) -> str:
    """The body of a Lark rule that takes what `json_schema` would."""
    return "%json " + json.dumps(json.loads(closed(json.dumps(schema))) | {"x-guidance": _JSON_DEFAULTS})


def grammar_rule(grammar: str, tokenizer: Tokenizer) -> str:
    """The body of a Lark rule that takes what `grammar` would."""
    return f"%lark {{\n{_lark(grammar, tokenizer)}\n}}"


def _lark(grammar: str, tokenizer: Tokenizer | None) -> str:
    _check_size(grammar, "grammar")
    return grammar if grammar.startswith("%llguidance") else to_lark(grammar, partial(_token_id, tokenizer))


def _check_size(text: str, kind: str) -> None:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"the {kind} has {len(text)} characters, and may have at most {_MOST_CHARACTERS}")


def _token_id(tokenizer: Tokenizer | None, spelling: str) -> int:
    tokens = tokenizer.encode(spelling) if tokenizer else [0]
    if len(tokens) != 1:
        raise ValueError(f"{spelling:.60} is not a token of this model")
    return tokens[0]


@cached_for_each_owner(16)
def _validated(compiled: str, kind: str) -> str:
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(compiled, limits=_LIMITS)
    if failed:
        cause = _one_line(messages[0])
        if kind == "JSON schema":
            cause = cause.replace("regex parse error", "a pattern cannot be read")
        raise InputError(f"the {kind} is not valid: {cause}")
    if any("oneOf" in message for message in messages):
        _log.warning("the JSON schema's oneOf is read as anyOf, since its alternatives may overlap")
    return compiled


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300]


class Grammar:
    """One request's place in a grammar. The text may end wherever the grammar is complete."""

    def __init__(self, options: SamplingOptions, tokenizer: Tokenizer) -> None:
        self._ends, self._size = tokenizer.end_of_generation, len(tokenizer)
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokenizer)))
        compiled = compile_grammar(options, tokenizer)
        self._matcher = llguidance.LLMatcher(_vocabularies[tokenizer], compiled, log_level=0, limits=_LIMITS)
        self._check()

    def allows(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        return not self._matcher.is_stopped() and self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.zeros(self._size, bool)
        if not self._matcher.is_stopped():
            mask |= np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size] > 0
        self._check()
        mask[list(self._ends)] = self._matcher.is_accepting()
        return mask

    def accept(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the grammar cannot be followed: {self._matcher.get_error().splitlines()[0]:.300}")


class _Pieces:
    """A vocabulary as llguidance wants it. One more token stands for the end, which `Grammar` handles itself."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        # A first byte of 0xFF, which no text has, marks a special token.
        pieces = (
            tokenizer.piece(token) or b"\xff" + tokenizer.piece(token, special=True) for token in range(len(tokenizer))
        )
        self.tokens = [*pieces, b"\xff<end>"]
        self.eos_token_id = len(tokenizer)
        self._ids = {piece: token for token, piece in enumerate(self.tokens)}
        whole = {self.tokens[token] for token in tokenizer.of_type(TokenType.USER_DEFINED) | tokenizer.markup}
        self._whole = re.compile(b"(%b)" % (b"|".join(map(re.escape, sorted(whole, key=len, reverse=True))) or b"(?!)"))

    def __call__(self, text: bytes) -> list[int]:
        """Spells out text that the grammar forces. No piece reaches into a marker that has a token of its own."""
        return [token for part in self._whole.split(text) for token in self._longest_first(part)]

    def _longest_first(self, text: bytes) -> list[int]:
        tokens = []
        while text:
            size = next((size for size in range(min(len(text), 64), 0, -1) if text[:size] in self._ids), 1)
            tokens.append(self._ids.get(text[:size], self.eos_token_id))
            text = text[size:]
        return tokens
