"""Applies the memory plan to a stage, before it downloads any weight."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tutti import catalogue
from tutti.engine_flags import check_engine_flags, check_vllm_devices
from tutti.errors import SetupError
from tutti.memory import advice, host_memory, notes
from tutti.memory.card import Card
from tutti.memory.plan import CardPlan, plan_card
from tutti.memory.sizing import SizedStage, size_stage
from tutti.settings import StageSettings, listed
from tutti.stage_plan import PlacedStage, layouts, vllm_ranks
from tutti_runtime.backends import Backend

logger = logging.getLogger(__name__)

# The most cards that an error suggests for tensor parallelism.
_MAX_RANKS = 16


def fit_to_device(role: str, settings: StageSettings, backend: Backend) -> StageSettings:
    """Refuses what the device cannot run or hold. Gives each of the back end's cards its share.

    Returns `settings`, with the defaults that had to be lowered.
    """
    if not backend.as_card():
        _check_on_host(role, settings, backend)
        return settings
    own, plans = _first_plans_that_fit(role, settings, backend)
    lowered: dict[str, Any] = {}
    for plan in plans.values():
        for name, value in plan.allotment(own).lowered.items():
            lowered[name] = min(value, lowered.get(name, value))
        if own.role == "thinker":
            for note in notes.left_out_notes(plan):
                logger.info("%s", note)
    for note in notes.lowered_notes(role, lowered):
        logger.warning("%s", note)
    for part, share in zip(backend.parts, _shares(own, plans, settings), strict=False):
        part.settings = replace(part.settings, **lowered, gpu_memory_utilization=share)
    return replace(settings, **lowered)


def cards_by_index(stage: SizedStage, backend: Backend) -> dict[str, Card]:
    """Under vLLM, one back end may stand for further cards, which are taken to be like it."""
    cards = [card for part in backend.parts if (card := part.as_card())]
    return dict(zip(stage.cards, cards + cards[:1] * len(stage.cards), strict=False))


def check_can_run(stage: SizedStage, kind: type[Backend]) -> None:
    """Refuses what no amount of memory would let the stage load."""
    length = stage.settings.max_model_len or 0
    if stage.footprint and 0 < stage.footprint.max_positions < length:
        raise SetupError(
            f"--max-model-len is {length}, but the model reads {stage.footprint.max_positions}. Lower it."
        )
    # --engine reaches every stage, but only a thinker runs on vLLM.
    settings = stage.settings if stage.role == "thinker" else replace(stage.settings, engine="native")
    if stage.quantization and (reason := kind.quantization_refusal(stage.quantization, settings)):
        raise SetupError(reason)
    if stage.role == "thinker" and stage.has_cache:
        _check_engine(stage)


def _check_engine(stage: SizedStage) -> None:
    """vLLM itself would refuse these only after the download."""
    settings = stage.settings
    check_engine_flags(settings)
    if settings.engine == "vllm":
        check_vllm_devices(len(listed(settings.device)), vllm_ranks(settings))
    if not stage.can_divide_heads(settings.tensor_parallel_size):
        sizes = ", ".join(str(x) for x in range(1, _MAX_RANKS + 1) if stage.can_divide_heads(x))
        raise SetupError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} does not divide the attention heads of "
            f"{stage.model}. Choose from: {sizes}."
        )


def _check_on_host(role: str, settings: StageSettings, backend: Backend) -> None:
    """Weights may be mapped from disk, and the host may swap, so size is no reason to refuse."""
    if role != "thinker":
        return
    stage = size_stage(PlacedStage(role, replace(settings, background=False, asr_model="none")))
    check_can_run(stage, type(backend))
    stages = [stage, *map(size_stage, _own_speech_on_host(settings))]
    if warning := advice.host_warning(stages, host_memory.total_bytes()):
        logger.warning("%s", warning)


def _own_speech_on_host(settings: StageSettings) -> list[PlacedStage]:
    """An omni thinker's talker and vocoder. Only under `tutti serve` are they known to be on its machine."""
    if not settings.layout or catalogue.resolve(settings.model).needs_tts:
        return []
    own, others = next(layouts("thinker", settings))
    speech = (x for x in others if x.role in ("talker", "code2wav") and x.settings.model == settings.model)
    return [x for x in speech if x.cards in (own.cards, ["cpu"])]


def _first_plans_that_fit(
    role: str, settings: StageSettings, backend: Backend
) -> tuple[SizedStage, dict[str, CardPlan]]:
    """The stage, and a plan for each of its cards."""
    kind = type(backend)
    for number, (placed, neighbours) in enumerate(layouts(role, settings)):
        own = size_stage(placed)
        check_can_run(own, kind)
        nearby = (size_stage(x) for x in neighbours if {*x.cards} & {*own.cards})
        # With `--device auto`, a stage that this kind of card refuses goes elsewhere.
        stages = [own, *(x for x in nearby if not kind.refusal(x.role, x.family, x.settings))]
        plans = {x: plan_card(stages, x, card) for x, card in cards_by_index(own, backend).items()}
        short = next((plan for plan in plans.values() if plan.shortfall), None)
        if short is None:
            if number:
                logger.warning(
                    "its model's other stages do not all fit beside the %s, so they must run elsewhere "
                    "(--shares-card-with)",
                    role,
                )
            if "auto" in settings.shares_card_with and not settings.layout:
                _log_assumed_neighbours(own, plans)
            return own, plans
    assert short
    message = advice.refusal(
        stages, short, backend.flag_name, lambda x: not kind.quantization_refusal(x, settings)
    )
    if not settings.layout and stages[1:]:
        message += "\nIf the other stages have cards of their own, set --shares-card-with none."
    # Whoever sizes the cache by hand has taken the plan over. vLLM's arguments may offload or quantize.
    is_up_to_vllm = role == "thinker" and settings.engine_args and not any(x.has_cache for x in stages[1:])
    if not (is_up_to_vllm or any(x.settings.kv_cache_memory_bytes for x in stages)):
        raise SetupError(message)
    logger.warning("%s", message)
    return own, {}


def _log_assumed_neighbours(own: SizedStage, plans: Mapping[str, CardPlan]) -> None:
    others = [x for plan in plans.values() for x in plan.allotments if x.stage is not own and x.total]
    if others:
        logger.warning(
            "the %s leaves %s of its card to other stages (%s). If they run elsewhere, give it "
            "--shares-card-with none",
            own.role,
            advice.gibibytes(sum(x.total for x in others)),
            ", ".join(x.stage.role for x in others),
        )


def _shares(
    own: SizedStage, plans: Mapping[str, CardPlan], settings: StageSettings
) -> Sequence[float | None]:
    if settings.background:  # Without a share of its own, it takes a small cache from what is free.
        return [settings.gpu_memory_utilization if own.has_own_share else None] * len(plans)
    if own.role == "thinker" and settings.engine == "vllm" and own.has_cache and not own.has_own_share:
        return [_vllm_share(own, list(plans.values())) for _ in plans]
    return [plan.share(own) for plan in plans.values()]


def _vllm_share(own: SizedStage, plans: Sequence[CardPlan]) -> float:
    """vLLM uses the same fraction of each card: this one, minus the encoders' weights.

    The encoders are only on the first card. Their working memory for pictures is left out of the fraction.
    """
    first, *others = (plan.allotment(own) for plan in plans)
    card = plans[0].card
    rooms = [first.total - first.pictures, *(x.total + own.encoder_bytes(card) for x in others)]
    return min(rooms) / card.total_bytes
