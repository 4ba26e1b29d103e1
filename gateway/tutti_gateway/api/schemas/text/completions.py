"""The bodies of POST /v1/completions, and of vLLM's POST /tokenize and POST /detokenize."""

from typing import Annotated, Self

from pydantic import Discriminator, Field, Tag, model_validator

from tutti.sampling import MAX_LOGPROBS
from tutti_gateway.api.schemas import common
from tutti_gateway.api.schemas.base import UNION, Items, Schema, about
from tutti_gateway.api.schemas.errors import FieldError
from tutti_gateway.api.schemas.fields import UINT32_MAX, Count, Integer, Only, Range
from tutti_gateway.api.schemas.text import chat
from tutti_gateway.api.schemas.text.output_format import Constrained, ResponseFormat
from tutti_gateway.api.schemas.text.sampling import ChoiceCount, SamplingParams

MAX_COMPLETIONS = 2048
# A context may hold more tokens than `Items` allows. The limit on a body's commas holds.
_TokenIds = Annotated[list[Annotated[int, Field(ge=0, le=UINT32_MAX)]], Field(fail_fast=True)]


def _prompt_kind(prompt: object) -> str:
    if not isinstance(prompt, list):
        return "text"
    first = next(iter(prompt), None)
    return "texts" if isinstance(first, str) else "id lists" if isinstance(first, list) else "ids"


_Prompts = Annotated[
    Annotated[str, Tag("text")]
    | Annotated[Items[str], Tag("texts")]
    | Annotated[_TokenIds, Tag("ids")]
    | Annotated[Items[_TokenIds], Tag("id lists")],
    Discriminator(_prompt_kind),
    UNION,
]


class CompletionRequest(chat.Bookkeeping, Constrained, SamplingParams, common.JsonRequest):
    nullable = ("max_tokens",)
    prompt: _Prompts = Field(description="Text or token ids, or a list of either. No chat template is used.")
    max_tokens: Count | None = about("Null means as many as the context holds.", 16)
    n: ChoiceCount = about("How many choices for each prompt. Choice i has the seed + i.", 1)
    logprobs: Annotated[Integer, Range(0, MAX_LOGPROBS)] | None = None
    echo: bool = about("The text begins with the prompt. Not with `logprobs`.", False)
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: chat.StreamOptions = chat.StreamOptions()
    suffix: Annotated[object, Only("")] = None

    @property
    def prompts(self) -> list[str] | list[list[int]]:
        return self.prompt if _prompt_kind(self.prompt) in ("texts", "id lists") else [self.prompt]  # type: ignore[return-value]

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if not all(self.prompts):
            raise FieldError("is empty, or holds an empty one. Give text or token ids.", at=("prompt",))
        if (count := len(self.prompts) * self.n) > MAX_COMPLETIONS:
            problem = f"asks for {count} completions, and the limit is {MAX_COMPLETIONS}. Send fewer."
            raise FieldError(problem, "too_many_items", ("prompt",))
        if self.echo and self.logprobs is not None:
            problem = "cannot go with logprobs, since this server does not score a prompt. Give one of them."
            raise FieldError(problem, "unsupported_parameter", ("echo",))
        return self


class _TokenizerRequest(Schema):
    model: str = about("The served model, if left out.", "")


class TokenizeBody(chat.Conversation, _TokenizerRequest):
    prompt: str | None = about("Text, in place of `messages`.")
    messages: Items[chat.ChatMessage] = Field(default=[])
    add_special_tokens: bool | None = about("For `prompt`, where it is true by default.")
    add_generation_prompt: bool | None = about("For `messages`, where it is true by default.")
    return_token_strs: bool = False
    continue_final_message: Annotated[object, Only(False)] = None

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise FieldError("or messages must be given, and only one of them.", at=("prompt",))
        if self.tools and not self.messages:
            problem = "cannot go with prompt, which has no chat template. Give messages."
            raise FieldError(problem, "unsupported_parameter", ("tools",))
        if self.messages and self.add_special_tokens:
            problem = "cannot go with messages, whose chat template writes those tokens. Leave it out."
            raise FieldError(problem, "unsupported_parameter", ("add_special_tokens",))
        return self


class DetokenizeBody(_TokenizerRequest):
    tokens: _TokenIds
