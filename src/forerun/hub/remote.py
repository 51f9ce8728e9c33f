"""One Hugging Face repository, with every failure to reach it put into one line."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)

from forerun.errors import ModelError

_TIMEOUT_SECONDS = 30


class Repository:
    """The files of the main branch, pinned to one commit so that shards and config belong together."""

    def __init__(self, name: str) -> None:
        self._name, self._api = name, HfApi(library_name="forerun")
        with _one_line_errors("it is not cached, and the hub cannot be reached"):
            info = self._api.model_info(name, timeout=_TIMEOUT_SECONDS)
        self._commit = info.sha
        names = (sibling.rfilename for sibling in info.siblings or ())
        self.files = {name for name in names if not Path(name).anchor and ".." not in Path(name).parts}

    def download(self, names: Iterable[str], folder: Path) -> list[Path]:
        """Downloads straight into `folder`, which leaves no second copy in huggingface_hub's own cache."""
        paths = []
        for name in names:
            if name not in self.files:
                raise ModelError(f"the repository has no {name}")
            with _one_line_errors(f"the download of {name} failed"):
                self._api.hf_hub_download(self._name, name, revision=self._commit, local_dir=folder)
            paths.append(folder / name)
        return paths


@contextmanager
def _one_line_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise ModelError("the repository is gated: accept its terms on its page, and set HF_TOKEN") from error
    except RepositoryNotFoundError as error:
        raise ModelError("there is no such file, folder or repository (a private one needs HF_TOKEN)") from error
    except OfflineModeIsEnabled as error:
        raise ModelError("it is not cached, and HF_HUB_OFFLINE forbids downloads") from error
    except HfHubHTTPError as error:
        raise ModelError(f"the hub answered {error.response.status_code} {error.response.reason_phrase}") from error
    except Exception as error:  # the HTTP and Xet clients underneath share no base class, and vary between releases
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        # This one speaks of huggingface_hub's own cache, and wraps what really went wrong.
        cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
        raise ModelError(f"{failure}: {' '.join(str(cause).split()) or type(cause).__name__}") from error
