"""POST /v1/images/generations."""

import base64
import re
import time

from tutti.errors import quoted
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest, PictureFile
from tutti.v1.stage_pb2 import Notice
from tutti_gateway.api.rest.exchange import EVENT_STREAM, Exchange, Json, json_response, message_json, to_json
from tutti_gateway.api.rest.fields import Fields, invalid
from tutti_gateway.gateway import Gateway
from tutti_gateway.media.image_encoder import FORMATS

NEUTRAL: dict[str, tuple[object, ...]] = {"background": ("auto", "opaque"), "moderation": ("auto", "low")}
# OpenAI's dials that no open model has, with the values that ask for nothing.
_DIALS = {"quality": ("auto", "standard"), "style": ()}


async def answer_images(gateway: Gateway, exchange: Exchange) -> None:
    body = Fields.of_body(exchange.body)
    request = read_drawing(body, body.require("prompt", str))
    as_url = body.choice("response_format", ("b64_json", "url")) == "url"
    stream, with_progress = body.get("stream", bool), body.get("include_progress", bool)
    notices = _unused_dials(body)
    body.skip("user")
    body.finish(NEUTRAL)
    if stream:
        await _stream(gateway, request, exchange, notices, bool(with_progress))
        return
    pictures = await draw_all(gateway, request, exchange, notices)
    data = [
        {**({"url": data_url(x, request.format)} if as_url else {"b64_json": _base64(x)}), "seed": x.seed}
        for x in pictures
    ]
    answer = {"created": int(time.time()), "data": data, **_about(pictures[0], request.format)}
    await exchange.respond(json_response(answer | warnings(notices)))


def read_drawing(body: Fields, prompt: str) -> GatewayServiceDrawRequest:
    """The fields that this route and chat have in common. The stage checks their ranges."""
    width, height = _size(body)
    start = DrawStart(
        prompt=prompt,
        negative_prompt=body.get("negative_prompt", str),
        width=width,
        height=height,
        steps=body.integer("num_inference_steps"),
        guidance_scale=body.number("guidance_scale"),
        true_cfg_scale=body.number(_either(body, "true_cfg_scale", "cfg_scale")),
        count=body.integer(_either(body, "n", "num_outputs_per_prompt")),
        seed=body.seed(),
    )
    return GatewayServiceDrawRequest(
        model=body.text("model"),
        start=start,
        format=body.choice("output_format", FORMATS) or "png",
        quality=body.integer("output_compression", high=100),
    )


async def draw_all(
    gateway: Gateway, request: GatewayServiceDrawRequest, exchange: Exchange, notices: list[Notice]
) -> list[PictureFile]:
    """The pictures in order. The stage's notices are added to `notices`."""
    pictures = []
    async with gateway.draw(request, exchange.call) as events:
        async for event in events:
            if event.HasField("picture"):
                pictures.append(event.picture)
            elif event.HasField("notice"):
                notices.append(event.notice)
    return sorted(pictures, key=lambda picture: picture.number)


def data_url(picture: PictureFile, kind: str) -> str:
    return f"data:image/{kind};base64,{_base64(picture)}"


def warnings(notices: list[Notice]) -> Json:
    return {"warnings": [message_json(notice) for notice in notices]} if notices else {}


async def _stream(
    gateway: Gateway,
    request: GatewayServiceDrawRequest,
    exchange: Exchange,
    notices: list[Notice],
    with_progress: bool,
) -> None:
    async def send(kind: str, payload: Json) -> None:
        payload = {"type": f"image_generation.{kind}", **payload, **warnings(notices)}
        notices.clear()
        await exchange.write(f"event: {payload['type']}\ndata: {to_json(payload)}\n\n".encode())

    async with gateway.draw(request, exchange.call) as events:
        async for event in events:
            if exchange.streaming is None:
                await exchange.begin(EVENT_STREAM)
            if event.HasField("notice"):
                notices.append(event.notice)
            elif event.HasField("progress") and with_progress:
                await send("progress", {"step": event.progress.step, "steps": event.progress.steps})
            elif event.HasField("picture"):
                picture = event.picture
                facts = {"index": picture.number, "seed": picture.seed, "created_at": int(time.time())}
                await send(
                    "completed", {"b64_json": _base64(picture), **facts, **_about(picture, request.format)}
                )
    await exchange.end(b"data: [DONE]\n\n")


def _unused_dials(body: Fields) -> list[Notice]:
    names = [name for name, neutral in _DIALS.items() if body.text(name) not in ("", *neutral)]
    if body.integer("partial_images", high=3):
        names.append("partial_images")
    return [
        Notice(code="parameter_ignored", message=f"{name} has no effect on this server.") for name in names
    ]


def _either(body: Fields, name: str, alias: str) -> str:
    if body.holds(name) and body.holds(alias):
        raise invalid(alias, f"is another name for {name}. Give one of them.")
    return alias if body.holds(alias) else name


def _size(body: Fields) -> tuple[int | None, int | None]:
    size, sides = body.text("size"), (body.integer("width"), body.integer("height"))
    if size in ("", "auto"):
        return sides
    if not (found := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", size)):
        raise invalid("size", f'must be WIDTHxHEIGHT, as "512x512", or "auto", but is {quoted(size)}.')
    named = int(found[1]), int(found[2])
    if any(side not in (None, other) for side, other in zip(sides, named, strict=True)):
        raise invalid("size", "differs from width and height. Give one or the other.")
    return named


def _about(picture: PictureFile, kind: str) -> Json:
    return {"output_format": kind, "size": f"{picture.width}x{picture.height}", "background": "opaque"}


def _base64(picture: PictureFile) -> str:
    return base64.b64encode(picture.data).decode()
