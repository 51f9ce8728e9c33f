"""Tiny sound inputs for each target, from the product's writers and those of the tests."""

import io
import shutil
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from forerun._lookup import CorpusCounter
from forerun.convert import convert, ggml
from forerun.drafting.cache_files import Format, VocabularyId, write_cache
from forerun.drafting.tiers import Tiers
from forerun.evaluation.logits_file import saving
from forerun.formats.gguf_header import Header, TensorEntry, read_header
from forerun.graph.chunks import Chunk
from forerun.graph.prompt import Prompt
from forerun.quantize.importance import Importance
from forerun.quantize.importance_files import write_importance
from fuzz import framing, targets
from fuzz.headers import packed
from tests.text.vocabularies import bpe, spm, write_vocabulary

Seeds = Iterator[tuple[str, bytes]]  # each with its target's name


def make_models(folder: Path) -> dict[str, Path]:
    """One of each family that the tests know, but for those with dozens of layers."""
    from tests import checkpoints, encoder_checkpoints

    makers = dict.fromkeys([*checkpoints.FAMILIES, "refact"], checkpoints.make_checkpoint)
    makers |= dict.fromkeys(encoder_checkpoints.FAMILIES, encoder_checkpoints.make_encoder)
    for family, make in makers.items():
        make(folder / family, family)
        convert(folder / family, folder / f"{family}.gguf")
    return {family: folder / f"{family}.gguf" for family in makers}


def seeds(folder: Path, models: Mapping[str, Path]) -> Seeds:
    """Also leaves in `folder` what the targets expect there."""
    for name in targets.STATE_MODELS:
        shutil.copy(models[name.removesuffix(".gguf")], folder / name)
    for path in models.values():
        yield "model", packed(header := read_header(path.read_bytes()))  # type: ignore[arg-type]
        if header.metadata["tokenizer.ggml.model"] != "gpt2":
            yield "tokenizer", packed(header._replace(tensors={}))
    for write in _headers, _vocabularies, _old_files, _caches, _states, _importance, _logits:
        yield from write(folder / "seed")


def _headers(path: Path) -> Seeds:
    keys = {"general.architecture": "gemma3", "general.alignment": 32, "split.count": 1, "flag": True, "real": 0.5}
    keys |= {"tokenizer.ggml.tokens": ["a", "b"], "nested": [np.ones(2, "f"), ["a"]]}
    for kind in GGMLQuantizationType:
        block, size = GGML_QUANT_SIZES[kind]
        tensors = {"token_embd.weight": TensorEntry(kind, (1, block), 0, size)}
        yield "gguf", packed(Header(3, keys, {}, tensors, 0)) + framing.WEIGHTS[:size]


def _vocabularies(path: Path) -> Seeds:
    from sentencepiece import SentencePieceTrainer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    ranked = spm(pieces=("▁", "a", "b", "ab"), model="gemma4", merges=["a b"])
    for keys in bpe(), bpe(pre="llama-bpe"), spm(), ranked:
        yield "tokenizer", write_vocabulary(path, **keys).read_bytes()

    path.write_text("EF\t69\n4F\t6F 6F\n")  # two rules of normalisation
    trained = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["ab"]),
        model_writer=trained,
        model_type="char",
        normalization_rule_tsv=str(path),
        minloglevel=2,
    )
    rules = np.frombuffer(ModelProto.FromString(trained.getvalue()).normalizer_spec.precompiled_charsmap, np.uint8)
    unigram = {"model": "t5", "tokens": ["<pad>", "</s>", "<unk>", "▁", "o"], "scores": np.ones(5, "f")}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (unigram | {"precompiled_charsmap": rules}).items()}
    yield "tokenizer", packed(Header(3, metadata, {}, {}, 0))


def _old_files(path: Path) -> Seeds:
    """Two values wide, so that few mutations are spent on weights."""
    modules = ggml._MODULES | {f"layers.0.{name}": module for name, module in ggml._LAYER_MODULES.items()}
    for start in b"lmgg", b"fmgg\1\0\0\0", b"tjgg\3\0\0\0":
        data = start + struct.pack("<7I", 5, 2, 2, 1, 1, 2, 1)
        for piece in b"?", b"", b"", b" a", b"b":
            data += struct.pack("<I", len(piece)) + piece + bytes(0 if start == b"lmgg" else 4)
        for module, (_, axes) in modules.items():
            name, shape = f"{module}.weight".encode(), [5 if axis == "vocabulary" else 2 for axis in axes.split()]
            data += struct.pack(f"<{3 + len(shape)}I", len(shape), len(name), 1, *shape[::-1]) + name
            data += bytes(-len(data) % 32 if start.startswith(b"tjgg") else 0) + np.ones(shape, "<f2").tobytes()
        yield "ggml", data


def _caches(path: Path) -> Seeds:
    tiers, counter = Tiers(targets.VOCAB_SIZE, targets.FINGERPRINT), CorpusCounter(1 << 20)
    tiers.begin(targets.TOKENS).finish()
    counter.extend(targets.TOKENS * 100)
    for table in tiers._native.dynamic, counter.table:
        for file_format in Format:
            write_cache(path, table, VocabularyId.of(targets.VOCAB_SIZE, targets.FINGERPRINT), file_format)
            yield from ((target, path.read_bytes()) for target in ("cache", "index"))


def _states(path: Path) -> Seeds:
    for choice, name in enumerate(targets.STATE_MODELS):
        llm = targets.load(path.with_name(name))
        with llm.context() as context:
            sequence, batch = context.sequence(), context.batch()
            batch.add(sequence, targets.TOKENS * 2)
            context.decode(batch)
            context.commit(sequence, len(batch))
            text = sequence.tokens
            for tokens in Prompt([1, Chunk(-7, 4, columns=2), *text[5:]]), text:
                sequence.tokens = tokens
                if tokens is text:  # version 4, if the model has windows
                    llm._runtime.engine.runner.cache.cut_windows(sequence, 0)
                context.save(sequence, path)
                yield "state", bytes([choice]) + framing.state_outline(path.read_bytes())


def _importance(path: Path) -> Seeds:
    importance, rows = Importance(2, 2, ["text"]), np.ones((3, 4), np.float32)
    importance.observe("dense", targets.SHAPES["dense"], rows, None)
    importance.observe("experts", targets.SHAPES["experts"], rows, np.array([2, 0, 2]))
    for dat in False, True:
        write_importance(importance, path, dat=dat)
        yield "importance", path.read_bytes()


def _logits(path: Path) -> Seeds:
    path.unlink()
    with saving(path, [[0, 1, 2, 1], [2, 2, 0, 1]], 3) as save:
        for _ in range(2):
            save(np.log(np.array([0.2, 0.3, 0.5], np.float32)))
    yield "logits", path.read_bytes()
