"""tokenizer.json, in its versions 1.0 and 2.0.

It is read here because each major release of `tokenizers` gives another account of the same file, and 0.x reads only
the older version. A conversion must not depend on which is installed.
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError

from forerun.convert.folder import read_text
from forerun.errors import ModelError
from forerun.text.charsmap import is_valid_charsmap
from forerun.text.pretokenizer import Step

Template = list[int | None]  # the ids that the post-processor adds, and None where a text goes


@dataclass
class TokenizerSpec:
    """What conversion needs of a tokenizer. The steps are flat lists, spelled as in version 1.0."""

    kind: str  # BPE, WordPiece, Unigram or WordLevel
    vocab: dict[int, str]
    scores: list[float] = field(default_factory=list)
    merges: list[tuple[str, str]] = field(default_factory=list)
    unknown: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuation: str = "##"
    normalizers: list[Step] = field(default_factory=list)
    pre_tokenizers: list[Step] = field(default_factory=list)
    added: dict[int, dict[str, Any]] = field(default_factory=dict)  # each has its "content", and may be "special"
    single: Template = field(default_factory=lambda: [None])
    pair: Template = field(default_factory=lambda: [None, None])

    def __post_init__(self) -> None:
        self.ids = {text: index for index, text in self.vocab.items()}

    def add_special_tokens(self, spellings: list[str]) -> None:
        """Those that the vocabulary has."""
        self.added |= {self.ids[text]: {"content": text, "special": True} for text in spellings if text in self.ids}

    def frame(self, cls: int, sep: int, *, doubled: bool = False) -> None:
        """With `doubled`, two separators stand between the texts of a pair."""
        self.single, self.pair = [cls, None, sep], [cls, None, sep, *[sep] * doubled, None, sep]

    def check_merges(self) -> None:
        for left, right in self.merges:
            if left not in self.ids or right not in self.ids or left + right not in self.ids:
                raise ValueError(f"the merge of {left!r:.40} and {right!r:.40} names a token that the vocabulary lacks")


class _Model(BaseModel):
    type: str | None = None  # the first files leave it out
    vocab: dict[str, NonNegativeInt] | list[tuple[str, float]]
    merges: list[tuple[str, str]] | list[str] | None = None
    unk_token: str | None = None
    unk_id: NonNegativeInt | None = None
    byte_fallback: bool | None = None
    byte_level: bool = False
    ignore_merges: bool | None = None
    continuing_subword_prefix: str | None = None


class _AddedToken(BaseModel):
    content: str
    special: bool = False


class _File(BaseModel):
    version: Literal["1.0", "2.0"] = "1.0"
    model: _Model
    added_tokens: list[_AddedToken] = []
    normalizer: Step | None = None
    piece_normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


def read_tokenizer_json(path: Path) -> TokenizerSpec:
    text = read_text(path)
    try:
        file = _File.model_validate_json(text)
        spec = _read_model(file.model)
        spec.normalizers = [_in_version_1(step) for step in _flattened(file.normalizer, "normalizers")]
        spec.pre_tokenizers = _pre_tokenizers(file)
        for step in _flattened(file.post_processor, "processors"):
            _read_post_processor(step, spec)
    except ValidationError as error:
        raise ModelError(f"{path.name} is not a valid tokenizer: {first_error(error)}") from None
    except (LookupError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"{path.name} is not a valid tokenizer: {error!r:.200}") from None
    free_ids = count(len(spec.vocab))  # the library numbers new tokens itself, whatever ids the file states
    for token in file.added_tokens:
        if token.content:
            if token.content not in spec.ids:
                spec.ids[token.content] = next(free_ids)
            spec.added[spec.ids[token.content]] = token.model_dump()
    return spec


def first_error(error: ValidationError) -> str:
    fault = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, fault['loc']))!r:.100}: {fault['msg']}" if fault["loc"] else fault["msg"]


def _read_model(model: _Model) -> TokenizerSpec:
    if isinstance(model.vocab, list):
        spec = TokenizerSpec("Unigram", {index: text for index, (text, _) in enumerate(model.vocab)})
        spec.scores = [score for _, score in model.vocab]
        spec.unknown = None if model.unk_id is None else model.vocab[model.unk_id][0]
    else:
        kind = model.type or ("WordPiece" if model.merges is None else "BPE")
        if kind == "Unigram":
            raise ValueError("a Unigram model must list its tokens with their scores")
        spec = TokenizerSpec(kind, {index: text for text, index in model.vocab.items()}, unknown=model.unk_token)
        spec.merges = [merge.partition(" ")[::2] if isinstance(merge, str) else merge for merge in model.merges or ()]
        spec.check_merges()
    spec.byte_fallback, spec.ignore_merges = bool(model.byte_fallback), bool(model.ignore_merges)
    if model.continuing_subword_prefix is not None:
        spec.continuation = model.continuing_subword_prefix
    return spec


def _flattened(node: Any, children: str) -> Iterator[Step]:
    match node:
        case {"type": "Sequence"} if isinstance(node.get(children), list):
            for child in node[children]:
                yield from _flattened(child, children)
        case {"type": str()}:
            yield node
        case _ if node is not None:
            raise ModelError(f"tokenizer.json has {node!r:.80} among its {children}")


def _pre_tokenizers(file: _File) -> list[Step]:
    """Version 2.0 has moved the effects of ByteLevel and Metaspace into the model and a stage of their own."""
    steps = [_in_version_1(step) for step in _flattened(file.pre_tokenizer, "pretokenizers")]
    match given := file.piece_normalizer or {}:
        case {"type": "Metaspace"}:
            mark = given.get("replacement", "▁")
            steps = [step for step in steps if step.get("pattern") != {"String": mark}]
            steps += [{"type": "WhitespaceSplit"}] * (given.get("whitespace_match") == "any_unicode")
            steps.append({"type": "Metaspace", "replacement": mark, "prepend_scheme": given.get("prepend", "always")})
        case _:
            steps += _flattened(file.piece_normalizer, "piece_normalizers")
    return steps + [{"type": "ByteLevel", "use_regex": False}] * file.model.byte_level


def _in_version_1(step: Step) -> Step:
    """The step with the defaults that conversion looks at, and with its charsmap as bytes."""
    if isinstance(pattern := step.get("pattern"), dict) and isinstance(pattern.get("Regex"), dict):
        step = step | {"pattern": {"Regex": pattern["Regex"]["pattern"]}}
    match step["type"]:
        case "Split":
            return {"behavior": "Isolated"} | step
        case "Metaspace":
            return {"prepend_scheme": "always" if step.get("add_prefix_space", True) else "never"} | step
        case "Precompiled" if not _holds_charsmap(step.get("precompiled_charsmap")):
            raise ModelError("tokenizer.json has a damaged precompiled_charsmap")
    return step


def _holds_charsmap(encoded: Any) -> bool:
    try:
        return is_valid_charsmap(base64.b64decode(encoded, validate=True))
    except (TypeError, ValueError):
        return False


def _read_post_processor(step: Step, spec: TokenizerSpec) -> None:
    match step["type"]:
        case "BertProcessing" | "RobertaProcessing":
            spec.frame(int(step["cls"][1]), int(step["sep"][1]), doubled=step["type"] == "RobertaProcessing")
        case "TemplateProcessing":
            spec.single, spec.pair = (_template(step, key) for key in ("single", "pair"))
        case kind if kind != "ByteLevel":  # which only moves offsets
            raise ModelError(f"tokenizer.json has a post-processor that is not supported: {kind!r:.40}")


def _template(step: Step, key: str) -> Template:
    template: Template = []
    for item in step.get(key, ()):
        match item:
            case {"SpecialToken": {"id": name}}:
                template += map(int, step["special_tokens"][name]["ids"])
            case {"ids": ids}:
                template += map(int, ids)
            case _:
                template.append(None)
    return template
