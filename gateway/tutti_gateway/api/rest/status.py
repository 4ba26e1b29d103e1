"""The routes that describe the server: health, metrics, models and voices."""

import time
from collections.abc import Iterable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tutti import __version__
from tutti.v1.gateway_pb2 import ModelStatus
from tutti.v1.stage_pb2 import Modality
from tutti_gateway.api.encoding import Json, json_response, message_json
from tutti_gateway.gateway import Gateway
from tutti_gateway.routing.openai_names import openai_task


def add_status_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        state = await gateway.describe()
        status = "unavailable" if gateway.models.problem() else "ok"
        if gateway.shutdown.begun.is_set():
            status = "draining"
        answer = {
            "status": status,
            "server": "tutti",
            "version": __version__,
            "model": state.model or None,
            "outputs": _names(state.outputs),
            "models": [_health_json(model) for model in state.models],
            "stages": [{"info": None, "load": None, **message_json(stage)} for stage in state.stages],
        }
        return json_response(answer, 200 if status == "ok" else 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        await gateway.stages.refresh()
        return Response(generate_latest(gateway.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def add_listing_routes(app: FastAPI, gateway: Gateway) -> None:
    about = {"object": "model", "created": int(time.time()), "owned_by": "tutti"}

    def entry(name: str, model: ModelStatus) -> Json:
        return {"id": name, **about, "root": model.name, **_abilities(model)}

    @app.get("/v1/models")
    async def models() -> Response:
        gateway.models.get("")  # Raises the 503 that says why, if the first model has no name yet.
        served = [model.status() for model in gateway.models.all if model.name]
        # As in vLLM, each served name has an entry.
        entries = [entry(name, model) for model in served for name in (model.name, *model.aliases)]
        return json_response({"object": "list", "data": entries})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        task = openai_task(name)
        is_served = any(name in model.names for model in gateway.models.all)
        found = gateway.models.find(name, task) if task and not is_served else gateway.models.get(name)
        return json_response(entry(name or found.name, found.status()))

    @app.get("/v1/audio/voices")
    async def voices(request: Request) -> Response:
        name, names = request.query_params.get("model", ""), []
        if name or any(model.can("speech") for model in gateway.models.all):
            speaker = gateway.models.find(name, "speech")
            talker = speaker.known("talker")
            # `choose` raises the 503 that says why, if no talker has ever answered.
            names = list((talker if talker.role else speaker.choose(["talker"])[0].info).voices)
        return json_response({"voices": names, "default": names[0] if names else None})


def _health_json(model: ModelStatus) -> Json:
    state = {"serving": model.serving, "problem": model.problem, "voices": list(model.voices)}
    return {"id": model.name, "aliases": list(model.aliases), **_abilities(model), **state}


def _abilities(model: ModelStatus) -> Json:
    return {
        "task": model.task or None,
        "inputs": _names(model.inputs),
        "outputs": _names(model.outputs),
        "max_model_len": model.max_model_len or None,
        "vision_model": model.vision_model or None,
    }


def _names(modalities: Iterable[Modality.ValueType]) -> list[str]:
    return [Modality.Name(modality).removeprefix("MODALITY_").lower() for modality in modalities]
