"""GBNF grammars and JSON schemas, through llguidance."""

import json
import re
from functools import lru_cache
from weakref import WeakKeyDictionary

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.sampling.options import SamplingOptions
from forerun.text import Tokenizer

_MOST_CHARACTERS = 1 << 20
_JSON_WHITESPACE = r" ?|\n[ \t]{0,20}"  # bounded, or a model can pad for ever

_vocabularies: WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer] = WeakKeyDictionary()


def compile_grammar(options: SamplingOptions) -> str:
    """Checks the options' grammar or schema, which needs no model, and gives it in llguidance's own form."""
    if options.grammar:
        return _compile("grammar", options.grammar)
    try:
        return _compile("JSON schema", json.dumps(options.json_schema))
    except (TypeError, RecursionError) as error:
        raise InputError(f"the JSON schema is not JSON: {error}") from None


@lru_cache(maxsize=16)
def _compile(kind: str, text: str) -> str:
    if not isinstance(text, str) or len(text) > _MOST_CHARACTERS:
        raise InputError(f"the {kind} must be text of at most {_MOST_CHARACTERS} characters")
    matcher = llguidance.LLMatcher
    try:
        if kind == "grammar":
            compiled = matcher.grammar_from_lark(text if text.startswith("%llguidance") else gbnf_to_lark(text))
        else:
            compiled = matcher.grammar_from_json_schema(text, defaults={"whitespace_pattern": _JSON_WHITESPACE})
        failed, messages = matcher.validate_grammar_with_warnings(compiled)
    except Exception as error:  # the converter raises plain exceptions
        failed, messages = True, [_with_line(str(error), text)]
    if failed:
        raise InputError(f"the {kind} is not valid: {messages[0].strip().splitlines()[0]:.300}")
    return compiled


def _with_line(message: str, grammar: str) -> str:
    """The converter gives the line of a syntax error, but not of a rule that is used and never defined."""
    if missing := re.match(r"Rule '(.+)' not found", message):
        use = re.search(rf"(?<![\w-]){re.escape(missing[1])}(?![\w-])", grammar)
        return f"{message} at line {grammar.count(chr(10), 0, use.start()) + 1}" if use else message
    return message


class Grammar:
    """One request's place in a grammar. The text may end wherever the grammar is complete."""

    def __init__(self, options: SamplingOptions, tokenizer: Tokenizer) -> None:
        self._ends, self._size = tokenizer.end_of_generation, len(tokenizer)
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokenizer)))
        self._matcher = llguidance.LLMatcher(_vocabularies[tokenizer], compile_grammar(options), log_level=0)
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

    def __call__(self, text: bytes) -> list[int]:
        """Spells out text that the grammar forces, longest piece first."""
        tokens = []
        while text:
            size = next((size for size in range(min(len(text), 64), 0, -1) if text[:size] in self._ids), 1)
            tokens.append(self._ids.get(text[:size], self.eos_token_id))
            text = text[size:]
        return tokens
