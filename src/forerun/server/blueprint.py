"""All that it takes to open a service, here or in another process."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.drafting.options import DraftOptions
from forerun.graph.backend import BackendOptions
from forerun.media.options import MediaOptions
from forerun.models.adjustments import Adjustments
from forerun.runtime import Runtime
from forerun.server.settings import Settings

if TYPE_CHECKING:
    from forerun.server.service import Service


@dataclass(frozen=True)
class Blueprint:
    model: str
    backend: BackendOptions
    drafting: DraftOptions
    adjustments: Adjustments
    template: str | None
    media: MediaOptions
    settings: Settings

    @property
    def name(self) -> str:
        """The model's, in replies."""
        return self.settings.alias or (Path(self.model).resolve().name if Path(self.model).exists() else self.model)

    def open(self) -> "Service":
        from forerun.server.service import Service

        runtime = Runtime(self.model, self.backend, self.drafting, self.adjustments, self.template, self.media)
        return Service(runtime, self.settings, self.name)
