"""The forms that a raw prompt may take."""

from collections.abc import Callable

from pydantic import StrictInt

from forerun.graph.prompt import Prompt
from forerun.media.attachments import Attachment
from forerun.server.errors import ApiError
from forerun.server.fields import Body, Mixed
from forerun.server.service import Service
from forerun.server.settings import MOST_CHOICES


class PromptObject(Body):
    prompt_string: str
    multimodal_data: tuple[str, ...] = ()


Prompts = str | PromptObject | list[StrictInt | str | Mixed | PromptObject]


def reader(service: Service, given: Prompts) -> Callable[[], list[Prompt]]:
    """A list with a token id in it is one prompt, and any other list is several."""
    several = given if isinstance(given, list) and not any(isinstance(item, int) for item in given) else [given]
    if len(several) > MOST_CHOICES:
        raise ApiError(400, f"prompt lists {len(several)} prompts, and may list at most {MOST_CHOICES}", "prompt")

    def encode(prompt: object) -> Prompt:
        if isinstance(prompt, PromptObject):
            if prompt.multimodal_data:
                return _with_images(service, prompt)
            prompt = prompt.prompt_string
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and all(isinstance(part, int | str) for part in prompt)
        ):
            return Prompt(service.tokenize(prompt, add_special=True))
        raise ApiError(400, "prompt has token ids beside whole prompts", "prompt")

    return lambda: [encode(prompt) for prompt in several]


def _with_images(service: Service, prompt: PromptObject) -> Prompt:
    urls = (data if data.startswith("data:") else f"data:;base64,{data}" for data in prompt.multimodal_data)
    images = [Attachment(f"multimodal_data[{index}]", url) for index, url in enumerate(urls)]
    return service.runtime.encode_with_images(prompt.prompt_string, images)
