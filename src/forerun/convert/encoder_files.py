"""The tokenizers of BERT, RoBERTa and T5 checkpoints that have no tokenizer.json."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from forerun.convert.folder import read_text
from forerun.errors import ModelError

# Many of these checkpoints leave the special tokens to their tokenizer's class.
BERT_SPECIALS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
ROBERTA_SPECIALS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
T5_SPECIALS = {"unk": "<unk>", "eos": "</s>", "pad": "<pad>"}

_MAX_SENTINELS = 1 << 16


def from_word_list(path: Path, settings: dict[str, Any], specials: dict[str, str]) -> Tokenizer:
    """BERT's vocab.txt, a token a line. `specials` spells each kind of special token."""
    lines = read_text(path).removesuffix("\n").split("\n")
    ids = {line: index for index, line in enumerate(lines)}
    for kind in "unk", "cls", "sep":
        if specials[kind] not in ids:
            raise ModelError(f"{path.name} lacks the {kind} token {specials[kind]!r:.40}")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=specials["unk"]))
    lowercase = bool(settings.get("do_lower_case", True))
    strip_accents = bool(settings.get("strip_accents", lowercase))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    sep, cls = ((specials[kind], ids[specials[kind]]) for kind in ("sep", "cls"))
    tokenizer.post_processor = processors.BertProcessing(sep, cls)
    tokenizer.add_special_tokens([text for text in specials.values() if text in ids])
    return tokenizer


def from_t5_pieces(model: Any, settings: dict[str, Any]) -> Tokenizer:
    """The sentinels that stand for blanked spans follow the pieces, the last one first."""
    count = settings.get("extra_ids", 100)
    if type(count) is not int or not 0 <= count <= _MAX_SENTINELS:
        raise ModelError(f"tokenizer_config.json: extra_ids must be from 0 to {_MAX_SENTINELS}, not {count!r:.40}")
    tokenizer = _unigram(model, [], [f"<extra_id_{number}>" for number in reversed(range(count))])
    if (eos := tokenizer.token_to_id("</s>")) is None:
        raise ModelError("spiece.model lacks T5's end token </s>")
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", eos)])
    return tokenizer


def from_xlm_roberta_pieces(model: Any) -> Tokenizer:
    """The model was trained with four special tokens in place of the file's three, so every other id is one higher."""
    if [piece.piece for piece in model.pieces[:3]] != ["<unk>", "<s>", "</s>"]:
        raise ModelError("sentencepiece.bpe.model does not start with XLM-RoBERTa's <unk>, <s> and </s>")
    tokenizer = _unigram(model, ["<s>", "<pad>", "</s>", "<unk>"], ["<mask>"])
    frame_as_roberta(tokenizer)
    return tokenizer


def frame_as_roberta(tokenizer: Tokenizer) -> None:
    sep, cls = tokenizer.token_to_id("</s>"), tokenizer.token_to_id("<s>")
    if sep is None or cls is None:
        raise ModelError("the vocabulary lacks RoBERTa's <s> or </s>")
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", sep), ("<s>", cls))


def _unigram(model: Any, first: list[str], last: list[str]) -> Tokenizer:
    """A SentencePiece model between special tokens, which replace any pieces of the same spelling."""
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise ModelError("the checkpoint has no tokenizer.json, and its SentencePiece model is not a Unigram one")
    placed = {*first, *last}
    pieces = [(piece.piece, piece.score) for piece in model.pieces if piece.piece not in placed]
    scored = [*((text, 0.0) for text in first), *pieces, *((text, 0.0) for text in last)]
    unknown = {piece.piece for piece in model.pieces if piece.type == piece.UNKNOWN}
    if not unknown:
        raise ModelError("the SentencePiece model has no unknown token")
    tokenizer = Tokenizer(models.Unigram(scored, next(i for i, (text, _) in enumerate(scored) if text in unknown)))
    rules = model.normalizer_spec
    if rules.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(rules.precompiled_charsmap)
    spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if rules.add_dummy_prefix else "never")
    collapse = [pre_tokenizers.WhitespaceSplit()] if rules.remove_extra_whitespaces else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*collapse, spaces])
    controls = [piece.piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    tokenizer.add_special_tokens([*first, *controls, *last])
    return tokenizer
