"""Nomic's BERT: rope in place of learned positions, and a gated feed-forward."""

from forerun.graph.ops import Function, Op, Rotation
from forerun.models.bert import Bert, BertCheckpoint
from forerun.models.blocks import Architecture, Block
from forerun.models.checkpoint import Checkpoint
from forerun.models.settings import Metadata


class NomicBertCheckpoint(BertCheckpoint):
    classes = ("NomicBertModel",)
    names = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.token_type_embeddings": "token_types",
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    }
    activations = ("silu", "swiglu")

    def position_metadata(self) -> Metadata:
        self.settings.require("prenorm", False)
        self.settings.require("rotary_emb_interleaved", False)
        trained = self.settings.count("max_trained_positions", self.settings.count("max_position_embeddings", 2048))
        return Checkpoint.position_metadata(self) | {"context_length": trained}


class NomicBert(Bert):
    checkpoint = NomicBertCheckpoint
    activation = Function("silu")

    def feed_forward(self, block: Block, x: Op) -> Op:
        return self.dense(block, x, block.hidden_width)

    def rotation(self, block: Block) -> Rotation | None:
        return Architecture.rotation(self, block)
