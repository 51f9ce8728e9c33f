"""The fields that every generating route takes, with llama-server's names. Unknown fields and nulls are ignored."""

from dataclasses import fields
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictBool, StrictInt, create_model, model_validator

from forerun.sampling import SamplingOptions
from forerun.server.settings import MOST_CHOICES

Count = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=-2, lt=2**31)]
Alternatives = Annotated[int, Field(ge=0, le=100)]
Stop = Annotated[str, Field(max_length=1024)]
Bias = StrictBool | float  # false bans a token
Mixed = list[StrictInt | str]  # token ids and texts, in a row


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class LoraScale(Body):
    id: Count
    scale: Annotated[float, Field(ge=-1e6, le=1e6)] = 0.0


NUMBERS = {field.name: field.type for field in fields(SamplingOptions) if field.type in (int, float, bool)}
del NUMBERS["cfg_scale"]
_declared: dict[str, Any] = {name: (kind | None, None) for name, kind in NUMBERS.items()}
_Numbers: Any = create_model("SamplingNumbers", __base__=Body, **_declared)


class Generation(_Numbers):  # type: ignore[misc]
    model: str | None = None  # there is one, so any name will do
    stream: bool = False
    max_tokens: Limit | None = Field(
        None, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens")
    )
    n: int = Field(1, ge=1, le=MOST_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: Stop | Annotated[list[Stop], Field(max_length=256)] = Field(
        [], validation_alias=AliasChoices("stop", "stop_sequences")
    )
    seed: int | None = None
    samplers: str | Annotated[list[str], Field(max_length=32)] | None = None
    dry_sequence_breakers: Annotated[list[Stop], Field(max_length=256)] | None = None
    logit_bias: dict[str, Bias] | list[tuple[StrictInt | str, Bias]] | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    cache_prompt: bool = True
    n_keep: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    n_discard: Count = 0
    id_slot: Annotated[int, Field(ge=-1)] = -1
    lora: list[LoraScale] | None = None
    n_probs: Alternatives = 0
    post_sampling_probs: bool = False
    return_drafts: bool = False  # whether a stream says which of its pieces were drafted
