"""The sampling parameters of a REST request."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tutti.errors import quoted
from tutti.sampling import RANGES
from tutti.v1.stage_pb2 import Sampling
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import UNION, Items, Schema, about
from tutti_gateway.api.schemas.errors import FieldError
from tutti_gateway.api.schemas.fields import UINT32_MAX, Count, Integer, Number, Only, Range, Rule, Unsigned
from tutti_gateway.pipeline.choices import MAX_CHOICES

# `tutti.sampling.check` checks these ranges.
_IN_RANGE = {name: Rule(minimum=low, maximum=high) for name, (low, high) in RANGES.items()}

ChoiceCount = Annotated[Integer, Range(1, MAX_CHOICES)]


def _by_token_id(biases: dict[str, float]) -> dict[int, float]:
    for key in biases:
        if not (re.fullmatch("[0-9]{1,10}", key) and int(key) <= UINT32_MAX):
            raise FieldError(f"has the key {quoted(key)}, which is no token id. /tokenize gives the ids.")
    return {int(key): bias for key, bias in biases.items()}


class SamplingParams(Schema):
    """A field with the name of one in the `Sampling` message is copied to it."""

    temperature: Annotated[Number, _IN_RANGE["temperature"]] | None = about(
        "0 always takes the likeliest token."
    )
    top_p: Annotated[Number, _IN_RANGE["top_p"]] | None = None
    top_k: Annotated[Integer, Range(-1, 2**32 - 1)] | None = about("0 or -1 is off.")
    repetition_penalty: Annotated[Number, _IN_RANGE["repetition_penalty"]] | None = None
    presence_penalty: Annotated[Number, _IN_RANGE["presence_penalty"]] | None = None
    frequency_penalty: Annotated[Number, _IN_RANGE["frequency_penalty"]] | None = None
    max_tokens: Count | None = about("The older name of `max_completion_tokens`.")
    max_completion_tokens: Count | None = None
    min_tokens: Unsigned | None = None
    seed: common.Seed | None = None
    stop: Annotated[str | Items[str], UNION] | None = None
    stop_token_ids: Items[Unsigned] | None = None
    ignore_eos: bool | None = None
    min_p: Annotated[Number, _IN_RANGE["min_p"]] | None = None
    logit_bias: Annotated[dict[str, Number], Field(fail_fast=True), AfterValidator(_by_token_id)] | None = (
        about("By token id: from -100 to 100.")
    )
    n: Annotated[object, Only(1)] = None
    best_of: Annotated[object, Only(1)] = None
    skip_special_tokens: Annotated[object, Only(True)] = None
    include_stop_str_in_output: Annotated[object, Only(False)] = None

    @model_validator(mode="after")
    def _check_max_tokens(self) -> Self:
        if {
            "max_tokens",
            "max_completion_tokens",
        } <= self.model_fields_set and self.max_tokens != self.max_completion_tokens:
            raise FieldError("differs from max_completion_tokens. Give one of them.", at=("max_tokens",))
        return self

    def sampling(self) -> Sampling:
        values = {name: getattr(self, name) for name in _COPIED & self.model_fields_set}
        values["max_tokens"] = self.max_completion_tokens or self.max_tokens
        if self.top_k == -1:
            values["top_k"] = 0
        if isinstance(self.stop, str):
            values["stop"] = [self.stop] if self.stop else []
        return Sampling(**values)


_COPIED = SamplingParams.model_fields.keys() & Sampling.DESCRIPTOR.fields_by_name.keys()
