"""The bodies that ask for images: POST /v1/images/generations, and vLLM-Omni's form of a chat request."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from tutti_gateway.api.schemas.base import OR_NO_ITEMS, UNION, Items, OpenSchema, about
from tutti_gateway.api.schemas.common import JsonRequest, Seed
from tutti_gateway.api.schemas.fields import (
    AnyHint,
    Hint,
    Ignored,
    Integer,
    Number,
    Only,
    Range,
    Rule,
    Unsigned,
)

_Guidance = Annotated[Number, Rule(minimum=0, maximum=20)]
_Positive = Annotated[Unsigned, Rule(minimum=1)]
_ImageCount = Annotated[Unsigned, Rule(minimum=1, maximum=10)]


class DiffusionParams(JsonRequest):
    negative_prompt: str | None = None
    size: Annotated[str, Rule(pattern="^(auto|[0-9]+x[0-9]+)?$")] = about(
        "`WIDTHxHEIGHT`, or `auto`.", "auto"
    )
    width: _Positive | None = None
    height: _Positive | None = None
    n: _ImageCount | None = about("How many images. Image i is generated from seed + i.")
    num_outputs_per_prompt: _ImageCount | None = about("Another name for `n`.")
    num_inference_steps: _Positive | None = about("Its range depends on the model.")
    guidance_scale: _Guidance | None = None
    true_cfg_scale: _Guidance | None = about("Guidance against the negative prompt.")
    cfg_scale: _Guidance | None = about("Another name for `true_cfg_scale`.")
    seed: Seed | None = None
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[Integer, Range(0, 100)] | None = about("The quality of JPEG or WebP.")
    user: Ignored = None
    safety_identifier: Ignored = None


class ImageRequest(DiffusionParams):
    prompt: str
    response_format: Literal["b64_json", "url"] = about("`url` gives a `data:` URL.", "b64_json")
    include_progress: bool = about(
        "Adds events to a stream: for each step, and while the model loads.", False
    )
    quality: Annotated[str, Hint("", "auto", "standard")] = ""
    style: Annotated[str, Hint("")] = ""
    complexity: AnyHint = None
    partial_images: Annotated[Integer, Range(0, 3), Hint(0)] = 0
    background: Annotated[object, Only("auto", "opaque")] = None
    moderation: Annotated[object, Only("auto", "low")] = None


class PromptPart(OpenSchema):
    type: str = ""
    text: str | None = None


class PromptMessage(OpenSchema):
    role: str = ""
    content: Annotated[str | Items[PromptPart], UNION] = ""


class ChatImageRequest(DiffusionParams):
    messages: Annotated[Items[PromptMessage], OR_NO_ITEMS, Rule(description="The user's last is the prompt.")]
    modalities: Items[Annotated[object, Rule(enum=["image", "text"])]] = about("It must hold `image`.", [])
    # Chat clients send these with every request. They apply to text, and this reply has none.
    temperature: Ignored = None
    top_p: Ignored = None
    max_tokens: Ignored = None
    max_completion_tokens: Ignored = None
    stream_options: Ignored = None

    @field_validator("messages", mode="before")
    @classmethod
    def _drop_unused_content(cls, messages: object) -> object:
        """Only the user's last message is read, so the others may hold anything."""
        if not isinstance(messages, list):
            return messages
        roles = {n: message.get("role") for n, message in enumerate(messages) if isinstance(message, dict)}
        last = max((n for n, role in roles.items() if role == "user"), default=None)
        return [{"role": roles[n]} if n in roles and n != last else x for n, x in enumerate(messages)]


class ChatRouting(OpenSchema, extra="allow"):
    """What is read first, to tell a chat request for images from one for text."""

    model: str = ""
    modalities: Items[object] = Field(default=[])
