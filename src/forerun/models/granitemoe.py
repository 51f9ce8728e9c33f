"""Granite with experts, and perhaps a shared one beside them."""

from forerun.models.granite import HYBRID_CLASS, Granite, GraniteCheckpoint, attends_everywhere
from forerun.models.settings import Settings


class GraniteMoeCheckpoint(GraniteCheckpoint):
    classes = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM", HYBRID_CLASS)

    @classmethod
    def fits(cls, settings: Settings) -> bool:
        return attends_everywhere(settings) and bool(settings.get("num_experts"))


class GraniteMoe(Granite):
    checkpoint = GraniteMoeCheckpoint
