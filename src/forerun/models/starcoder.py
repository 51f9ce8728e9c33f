"""StarCoder and SantaCoder: GPT-2 with one key head."""

from forerun.models.gpt2 import Gpt2, Gpt2Checkpoint


class StarCoderCheckpoint(Gpt2Checkpoint):
    classes = ("GPTBigCodeForCausalLM",)
    transposed = ()
    grouped_qkv = True

    def count_key_heads(self) -> int:
        return 1 if self.settings.get("multi_query", True) else self.heads


class StarCoder(Gpt2):
    checkpoint = StarCoderCheckpoint
