"""The images that the user of `run` names."""

from pathlib import Path

from forerun.api.model import Model
from forerun.chat.splicing import NO_ENCODER
from forerun.errors import InputError, naming
from forerun.media.attachments import Attachment


def read_image(model: Model, name: str) -> str:
    """A file or a download, as a data URL: a conversation needs it again at every turn, and may be saved."""
    with naming(field := name[:200]):
        if not (vision := model.runtime.vision):
            raise InputError(NO_ENCODER)
        from forerun.media.sources import Sources, is_url, without_file_scheme

        is_file = not (is_url(name) or name.startswith("data:"))
        picture = Sources(urls=True).read(Path(without_file_scheme(name)) if is_file else name)
    vision.expand([Attachment(field, picture)])  # damage, or a size past the context, shows now
    return picture.data_url()
