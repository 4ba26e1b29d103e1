"""Which stage processes serve a list of models, and the settings of each."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tutti import catalogue
from tutti.errors import SetupError, quoted
from tutti.families import installed, stage_names
from tutti.flags import from_flags, to_flags
from tutti.settings import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_MEMORY_SHARE,
    DEFAULT_VISION_MODEL,
    NO_MODEL,
    ComputeSettings,
    ModelSettings,
    StageSettings,
    listed,
)
from tutti.speculative_config import OFF

Overrides = Mapping[str, Mapping[str, Any]]

_VISION_PORT = 50065
# The other settings are sized for the main model, or need its engine.
_FOR_VISION_TOO = (
    *("device", "dtype", "quantization", "enforce_eager", "threads"),
    *("weight_cache_dir", "weight_cache_bytes"),
)
# A checkpoint that is not split into shards is about this large at most.
_SHARD_BYTES = 4 << 30
# The memory that stays free for a vision model, relative to that of all other stages.
_VISION_WEIGHT = 1 / 3


class _Stage(NamedTuple):
    role: str
    served: ModelSettings
    # None for a stage that loads at first use, and takes the memory that is free then.
    model: catalogue.Model | None


class PlacedStage(NamedTuple):
    role: str
    settings: StageSettings
    # Whether its `gpu_memory_utilization` is for it alone, and not for all the stages on its card.
    has_own_share: bool = False

    @property
    def cards(self) -> list[str]:
        return cards_of(self.role, self.settings)


def each_model(served: ModelSettings, models: Sequence[str]) -> list[ModelSettings]:
    """The settings of each of `models`. Several get one argument of `--served-model-name` each."""
    if len(models) <= 1:
        return [replace(served, model=models[0]) if models else served]
    names = served.served_model_name
    if names and len(names) != len(models):
        raise SetupError(
            f"There are {len(models)} models, but --served-model-name has {len(names)} arguments. Give one "
            "for each model, in the same order, with commas between the names of one model."
        )
    return [replace(served, model=x, served_model_name=names[at : at + 1]) for at, x in enumerate(models)]


def vision_thinker(settings: StageSettings) -> StageSettings:
    """`tutti stage vision` is a thinker that is its own vision model, and loads it at first use."""
    model, port = settings.vision_model or DEFAULT_VISION_MODEL, settings.port or _VISION_PORT
    return replace(
        settings, model=model, port=port, background=True, served_model_name=(), vision_model=model
    )


def plan_stages(
    served: ModelSettings | Sequence[ModelSettings], compute: ComputeSettings, overrides: Overrides
) -> dict[str, StageSettings]:
    """Each stage's settings, with a port on loopback and the layout that it plans its card from.

    The first stage of a role has that role as its key, and a later one has "ROLE of MODEL".
    """
    from tutti import rpc  # Not at the top: `make check-gpu` plans memory without gRPC's health package.

    placed = place_stages(served, compute, overrides)
    everyone = [(x.role, to_flags(x.settings), x.has_own_share) for x in placed.values()]
    planned = {}
    with contextlib.ExitStack() as probes:  # Held together, so that no two stages get the same port.
        for index, (key, stage) in enumerate(placed.items()):
            port = probes.enter_context(rpc.listen(stage.settings.host, 0)).getsockname()[1]
            planned[key] = replace(stage.settings, port=port, layout=json.dumps([index, everyone]))
    return planned


def place_stages(
    served: ModelSettings | Sequence[ModelSettings], compute: ComputeSettings, overrides: Overrides
) -> dict[str, PlacedStage]:
    stages: dict[str, _Stage] = {}
    for stage in _stages([served] if isinstance(served, ModelSettings) else served):
        stages[f"{stage.role} of {stage.served.names[0]}" if stage.role in stages else stage.role] = stage
    placed = {
        key: PlacedStage(
            x.role, _settings(x, compute, overrides), "gpu_memory_utilization" in overrides.get(x.role, {})
        )
        for key, x in stages.items()
    }
    return placed | dict(_with_fixed_shares(stages, placed, compute))


def layouts(role: str, settings: StageSettings) -> Iterator[tuple[PlacedStage, list[PlacedStage]]]:
    """A stage and the others that may be on its cards. The first of these layouts that fits is taken.

    `tutti serve` tells its stages the layout. A stage that was started alone has `--shares-card-with`, and
    takes those stages to have its own settings.
    """
    named = settings.shares_card_with
    is_alone, is_auto = not named or NO_MODEL in named, "auto" in named
    has_share = bool(settings.gpu_memory_utilization) and is_alone
    if settings.layout and not settings.background:
        index, everyone = json.loads(settings.layout)
        stages = [PlacedStage(x, from_flags(flags, StageSettings), is_own) for x, flags, is_own in everyone]
        yield stages.pop(index), stages
        return
    if not (settings.background or role == "diffusion" or is_alone):
        beside = set(stage_names() if is_auto else named)
        yield _beside(role, settings, beside)
        # A share for all stages together says that they are on one card.
        if role == "thinker" and (settings.gpu_memory_utilization or not is_auto):
            return
        if role != "thinker":  # Which may be split, or on another card.
            yield _beside(role, settings, beside - {"thinker"})
    yield PlacedStage(role, replace(settings, background=False), has_share), []


def cards_of(role: str, settings: ComputeSettings) -> list[str]:
    """The stage's cards by index, so that "auto", "cuda" and "cuda:0" are the same card; or "cpu"."""
    indices = (device.rpartition(":")[2] for device in listed(settings.device))
    cards = [index if index.isdecimal() or index == "cpu" else "0" for index in indices]
    if role == "thinker" and len(cards) == 1 and cards != ["cpu"]:
        return [str(int(cards[0]) + rank) for rank in range(vllm_ranks(settings))]
    return cards


def vllm_ranks(settings: ComputeSettings) -> int:
    given = json.loads(settings.engine_args or "{}")
    stages = given.get("pipeline_parallel_size") or given.get("pipeline-parallel-size")
    return settings.tensor_parallel_size * (stages if isinstance(stages, int) and stages > 0 else 1)


def _beside(role: str, settings: StageSettings, roles: set[str]) -> tuple[PlacedStage, list[PlacedStage]]:
    served, compute = (
        {x.name: getattr(settings, x.name) for x in dataclasses.fields(kind)}
        for kind in (ModelSettings, ComputeSettings)
    )
    first = listed(settings.device)[0]
    overrides = {x: {"device": first if x in roles else "cpu"} for x in stage_names()}
    overrides[role] = {"device": settings.device, "dtype": settings.dtype}
    placed = place_stages(ModelSettings(**served), ComputeSettings(**compute), overrides)
    return placed.pop(role), list(placed.values())


def _with_fixed_shares(
    stages: Mapping[str, _Stage], placed: Mapping[str, PlacedStage], compute: ComputeSettings
) -> Iterator[tuple[str, PlacedStage]]:
    """The stages whose family has no `footprint`, each with a share by the family's `memory_weights`."""
    unsized = [
        key for key, x in stages.items() if x.model and not installed().spec(x.model.model_type).footprint
    ]
    weights = _memory_weights(stages) if unsized else {}
    if "vision" in stages and not compute.gpu_memory_utilization:
        # Otherwise the KV caches would fill the card before the vision model is first needed.
        weights["vision"] = _VISION_WEIGHT * sum(weights.values())
    for key in unsized:
        if key in weights and not (stage := placed[key]).has_own_share:
            sharing = sum(weights[x] for x in weights if {*placed[x].cards} & {*stage.cards})
            share = round(
                (compute.gpu_memory_utilization or DEFAULT_MEMORY_SHARE) * weights[key] / sharing, 4
            )
            yield key, PlacedStage(stage.role, replace(stage.settings, gpu_memory_utilization=share), True)


def _stages(all_served: Sequence[ModelSettings]) -> Iterator[_Stage]:
    _check_names(all_served)
    models = [(served, catalogue.resolve(served.model)) for served in all_served]
    has_tts, vision_stages = False, {}
    for served, model in models:
        if vision := catalogue.vision_model(model, served):
            if own := next((x.names[0] for x, other in models if vision in (x.model, other.checkpoint)), ""):
                served = replace(served, vision_model=own)
            else:
                vision_stages[vision] = _Stage("vision", replace(served, vision_model=vision), None)
        roles = catalogue.roles(model, served)
        if model.needs_tts and "talker" in roles:
            # The gateway lends the first model's voice to the others that have none of their own.
            roles, has_tts = ["thinker"] if has_tts else roles, True
        yield from (_Stage(role, served, model) for role in roles)
    first = all_served[0]
    is_usual = any(model.chats for _, model in models) and not any(model.draws for _, model in models)
    wants_images = is_usual or first.image_model != DEFAULT_IMAGE_MODEL
    host = next((served for served, model in models if not model.draws), None)
    if host and wants_images and first.image_model != NO_MODEL and not first.text_only:
        yield _Stage("diffusion", host, None)
    yield from vision_stages.values()


def _check_names(all_served: Sequence[ModelSettings]) -> None:
    owners: dict[str, int] = {}
    for index, served in enumerate(all_served):
        for name in served.names:
            if owners.setdefault(name, index) != index:
                raise SetupError(
                    f"Two models are named {quoted(name)}. Give each its own name with --served-model-name."
                )
            if "," in name and len(all_served) > 1:
                raise SetupError(
                    f"The name {quoted(name)} has a comma. Give another with --served-model-name."
                )


def _settings(stage: _Stage, compute: ComputeSettings, overrides: Overrides) -> StageSettings:
    values = dataclasses.asdict(compute)
    if stage.role == "vision":
        values = {name: values[name] for name in _FOR_VISION_TOO}
        values["speculative_config"] = OFF if compute.speculative_config == OFF else None
    if stage.role != "thinker":
        # Only a thinker can be split. Its first card also holds its encoders, so other stages take the last.
        values["device"] = compute.device.rpartition(",")[2].strip()
    if stage.model and stage.role in _own_float32_stages(stage.model):
        values["dtype"] = "auto"
    values |= overrides.get(stage.role, {})
    return StageSettings(**dataclasses.asdict(stage.served), **values, background=stage.model is None)


def _own_float32_stages(model: catalogue.Model) -> Sequence[str]:
    return () if model.needs_tts else installed().spec(model.model_type).float32_stages


def _memory_weights(stages: Mapping[str, _Stage]) -> dict[str, float]:
    """Models divide a card by the size of their weights, and a model's stages as its family says."""
    loaded = {key: (stage, stage.model) for key, stage in stages.items() if stage.model}
    has_several = len({stage.served.names for stage, _ in loaded.values()}) > 1
    weights = {}
    for key, (stage, model) in loaded.items():
        parts = model.memory_weights(stage.served.text_only)
        if stage.role in parts:
            size = _weight_bytes(model) if has_several else 1
            weights[key] = size * parts[stage.role] / sum(parts.values())
    return weights


def _weight_bytes(model: catalogue.Model) -> int:
    if model.draws:
        return _SHARD_BYTES
    index = model.files().read_json("model.safetensors.index.json", optional=True)
    return max(int(index.get("metadata", {}).get("total_size", 0)), _SHARD_BYTES)
