"""POST /v1/images/generations."""

import base64
import re
import time
from typing import Any

from tutti.errors import quoted
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.gateway_pb2 import GatewayServiceDrawRequest, PictureFile
from tutti.v1.stage_pb2 import Loading, Notice
from tutti_gateway.api.encoding import Json, json_response, loading_json, warnings_json
from tutti_gateway.api.rest.exchange import DONE_LINE, EVENT_STREAM, Exchange
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.images import DiffusionParams, ImageRequest
from tutti_gateway.gateway import Gateway


async def answer_images(gateway: Gateway, exchange: Exchange) -> None:
    body = ImageRequest.from_json(exchange.body)
    if body.stream:
        await _stream(gateway, body, exchange)
        return
    request, notices = draw_request(body, body.prompt), body.ignored_hints()
    pictures = await draw_all(gateway, request, exchange, notices)
    as_url = body.response_format == "url"
    data = [
        {**({"url": data_url(x, request.format)} if as_url else {"b64_json": _base64(x)}), "seed": x.seed}
        for x in pictures
    ]
    answer = {"created": int(time.time()), "data": data, **_file_info(pictures[0], request.format)}
    await exchange.respond(json_response(answer | warnings_json(notices)))


def draw_request(body: DiffusionParams, prompt: str) -> GatewayServiceDrawRequest:
    """The stage checks the ranges of these fields."""
    width, height = _size(body)
    start = DrawStart(
        prompt=prompt,
        negative_prompt=body.negative_prompt,
        width=width,
        height=height,
        steps=body.num_inference_steps,
        guidance_scale=body.guidance_scale,
        true_cfg_scale=_either(body, "true_cfg_scale", "cfg_scale"),
        count=_either(body, "n", "num_outputs_per_prompt"),
        seed=body.seed,
    )
    return GatewayServiceDrawRequest(
        model=body.model, start=start, format=body.output_format, quality=body.output_compression
    )


async def draw_all(
    gateway: Gateway, request: GatewayServiceDrawRequest, exchange: Exchange, notices: list[Notice]
) -> list[PictureFile]:
    """The images in order. The stage's notices are added to `notices`."""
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


async def _stream(gateway: Gateway, body: ImageRequest, exchange: Exchange) -> None:
    request, notices = draw_request(body, body.prompt), body.ignored_hints()

    async def send(kind: str, payload: Json) -> None:
        payload = {"type": f"image_generation.{kind}", **payload, **warnings_json(notices)}
        notices.clear()
        if exchange.streaming is None:
            await exchange.begin(EVENT_STREAM)
        await exchange.event(payload, payload["type"])

    async def send_loading(loading: Loading) -> None:
        await send("loading", {"loading": loading_json(loading)})

    with exchange.call.reporting_loads(send_loading if body.include_progress else None):
        async with gateway.draw(request, exchange.call) as events:
            async for event in events:
                if exchange.streaming is None:
                    await exchange.begin(EVENT_STREAM)
                if event.HasField("notice"):
                    notices.append(event.notice)
                elif event.HasField("progress") and body.include_progress:
                    await send("progress", {"step": event.progress.step, "steps": event.progress.steps})
                elif event.HasField("picture"):
                    picture, now = event.picture, int(time.time())
                    about: Json = {"index": picture.number, "seed": picture.seed, "created_at": now}
                    about |= _file_info(picture, request.format)
                    await send("completed", {"b64_json": _base64(picture), **about})
    await exchange.end(DONE_LINE)


def _either(body: DiffusionParams, name: str, alias: str) -> Any:
    if {name, alias} <= body.model_fields_set:
        raise invalid(alias, f"is another name for {name}. Give one of them.")
    return getattr(body, alias if alias in body.model_fields_set else name)


def _size(body: DiffusionParams) -> tuple[int | None, int | None]:
    size, sides = body.size, (body.width, body.height)
    if size in ("", "auto"):
        return sides
    if not (found := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", size)):
        raise invalid("size", f'must be WIDTHxHEIGHT, as "512x512", or "auto", but is {quoted(size)}.')
    named = int(found[1]), int(found[2])
    if any(side not in (None, other) for side, other in zip(sides, named, strict=True)):
        raise invalid("size", "differs from width and height. Give one or the other.")
    return named


def _file_info(picture: PictureFile, kind: str) -> Json:
    return {"output_format": kind, "size": f"{picture.width}x{picture.height}", "background": "opaque"}


def _base64(picture: PictureFile) -> str:
    return base64.b64encode(picture.data).decode()
