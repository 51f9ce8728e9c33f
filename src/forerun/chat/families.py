"""The chat formats that can be asked for by name, under llama.cpp's names."""

from importlib.resources import files

from forerun.errors import InputError


def _turns(opening: str, closing: str) -> str:
    """A format in which every message is its role's opening, its content and a closing."""
    turn = opening.replace("ROLE", "{{ message.role }}") + "{{ message.content }}" + closing
    reply = opening.replace("ROLE", "assistant")
    return "{% for message in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + reply + "{% endif %}"


# Each with the text that marks a model's own template as one of the family.
_FAMILIES = {
    "phi4": ("<|im_sep|>", _turns("<|im_start|>ROLE<|im_sep|>", "<|im_end|>")),
    "chatml": ("<|im_start|>", _turns("<|im_start|>ROLE\n", "<|im_end|>\n")),
    "llama3": ("<|start_header_id|>", _turns("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>")),
    "phi3": ("<|end|>", _turns("<|ROLE|>\n", "<|end|>\n")),
    "zephyr": ("<|user|>", _turns("<|ROLE|>\n", "<|endoftext|>\n")),
    "gemma": (
        "<start_of_turn>",
        "{% for message in messages if message.role != 'system' %}"
        "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content | trim }}\n\n{% endif %}"
        "{{ message.content | trim }}<end_of_turn>\n"
        "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    ),
    "llama2": (
        "[INST]",
        "{% for message in messages if message.role != 'system' %}{% if message.role == 'user' %}[INST] "
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n{% endif %}"
        "{{ message.content }} [/INST]{% else %}{{ message.content }}</s>{% endif %}{% endfor %}",
    ),
}
CHATML = _FAMILIES["chatml"][1]
_MARKED_FILES = {"gemma4": "<|turn>", "gpt-oss": "<|channel|>final", "mistral-v7-tekken": "[ARGS]"}
_IN_FILES = "gemma3", *_MARKED_FILES


def template_source(given: str) -> str:
    """The Jinja source for a family's name. Jinja itself passes through."""
    if (name := given.strip().lower()) in _FAMILIES:
        return _FAMILIES[name][1]
    if name in _IN_FILES:
        return (files("forerun.chat") / "templates" / f"{name}.jinja").read_text("utf-8")
    if "{{" not in given and "{%" not in given:
        raise InputError(f"{given!r:.40} is neither Jinja nor one of {', '.join([*_FAMILIES, *_IN_FILES])}")
    return given


def family_source(source: str) -> str:
    """The plain format that a template is a variation of."""
    for name, marker in _MARKED_FILES.items():
        if marker in source:
            return template_source(name)
    for marker, plain in _FAMILIES.values():
        if marker in source:
            return plain
    raise InputError(f"the chat template is of none of the families {', '.join(_FAMILIES)}: leave out --no-jinja")
