"""Divides one card between the stages on it.

Each stage makes the same plan from the same configs and takes its own line, so stages need not talk to each
other, and may start in any order. The working memory here is an estimate. A stage measures its own as it
loads, and gives its KV cache what is really left of its share.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tutti.memory.card import Card
from tutti.memory.footprint import Footprint
from tutti.memory.sizing import SizedStage
from tutti.settings import DEFAULT_IMAGE_MODEL, DEFAULT_MEMORY_SHARE

_DEFAULT_SEQUENCES = 64
# The costliest sampling sorts every logit: the values, their indices and the sort's workspace.
_SAMPLER_BYTES_PER_LOGIT = 40
# A long prompt's products may widen a quantized weight, a piece at a time.
_WIDENED_BYTES = 128 << 20
# The encoder's reserve is measured on a picture of this many tokens, and multiplied.
_PROBE_TOKENS = 1024


@dataclass(frozen=True)
class _Level:
    """How far the defaults are lowered. A level fits if each KV cache then holds `context` tokens."""

    context: int
    picture_tokens: int | None = None
    # Whether it may take more than the default share of the card.
    is_tight: bool = False
    vocoder_batch: int | None = None
    step_tokens: int | None = None
    sequences: int | None = None
    # The part of the weights that is added to the working memory, for what the allocator loses.
    margin: float = 0


# What costs least goes first. A step of video has up to 768 tokens, so pictures go no lower than the probe.
_LEVELS = (
    _Level(32768),
    _Level(32768, step_tokens=2048),
    _Level(32768, 4096, step_tokens=2048),
    _Level(32768, 4096, True, 8, 2048),
    _Level(16384, 2048, True, 4, 1024, 32),
    _Level(8192, 1024, True, 2, 512, 16),
    # These caches are too small to make up for an estimate that is low.
    _Level(2048, 1024, True, 1, 256, 8, margin=0.01),
)
_WHOLE_CONTEXT = _Level(sys.maxsize)


@dataclass(frozen=True)
class Allotment:
    """One stage's line of the plan, in bytes."""

    stage: SizedStage
    weights: int
    pictures: int
    working: int
    cache: int
    # What one token costs of `cache`.
    token_bytes: float
    # The settings that are lowered from their defaults, by name.
    lowered: Mapping[str, int]

    @property
    def total(self) -> int:
        return self.weights + self.pictures + self.working + self.cache

    @property
    def tokens(self) -> int:
        return round(self.cache / self.token_bytes) if self.token_bytes else 0


@dataclass(frozen=True)
class CardPlan:
    index: str
    card: Card
    allotments: Sequence[Allotment]
    # The bytes by which the smallest plan is too large. 0 if it fits.
    shortfall: int = 0
    # The stages that load at first use, and for which no memory is kept free.
    left_out: Sequence[SizedStage] = ()

    @property
    def processes(self) -> int:
        return sum(_processes(x.stage, self.index) for x in self.allotments)

    def allotment(self, stage: SizedStage) -> Allotment:
        return next(x for x in self.allotments if x.stage is stage)

    def share(self, stage: SizedStage) -> float | None:
        """The stage's `gpu_memory_utilization`."""
        if stage.has_own_share or not stage.has_cache:
            return stage.settings.gpu_memory_utilization
        return min(1, self.allotment(stage).total / self.card.total_bytes)


def plan_cards(stages: Sequence[SizedStage], card: Card) -> list[CardPlan]:
    """For a machine whose cards are all alike."""
    indices = sorted({index for stage in stages for index in stage.cards} - {"cpu"}, key=int)
    return [plan_card(stages, index, card) for index in indices]


def plan_card(stages: Sequence[SizedStage], index: str, card: Card) -> CardPlan:
    here = [stage for stage in stages if index in stage.cards]
    loaded = [stage for stage in here if not stage.settings.background]
    optional = [stage for stage in here if stage.settings.background]
    # A stage with a share of its own is planned alone within it.
    rooms = {stage: _share_bytes(stage, card) for stage in loaded if stage.has_own_share}
    own = [_fit([stage], index, card, room, room) for stage, room in rooms.items()]
    pooled = [stage for stage in loaded if not stage.has_own_share]
    pool = _plan_pool(pooled, [stage for stage in here if stage.has_own_share], optional, index, card)
    allotments = sorted(
        (x for plan in (*own, pool) for x in plan.allotments), key=lambda x: here.index(x.stage)
    )
    return replace(pool, allotments=allotments, shortfall=sum(plan.shortfall for plan in (*own, pool)))


def _plan_pool(
    pooled: Sequence[SizedStage],
    others: Sequence[SizedStage],
    optional: Sequence[SizedStage],
    index: str,
    card: Card,
) -> CardPlan:
    """The stages that divide `--gpu-memory-utilization`, beside `others`, which have their own shares."""
    taken = sum(_share_bytes(stage, card) for stage in others)
    processes = sum(_processes(stage, index) for stage in (*pooled, *others))
    ceiling = card.usable_bytes - processes * card.process_bytes - taken
    optional = [stage for stage in optional if not stage.has_own_share]
    if pooled and pooled[0].settings.gpu_memory_utilization:
        # The fixed shares of `memory_weights` are parts of this one.
        fixed = sum(_share_bytes(stage, card) for stage in others if not stage.footprint)
        room = min(ceiling, _share_bytes(pooled[0], card) - fixed)
        return replace(_fit(pooled, index, card, room, room), left_out=optional)
    usual = int(DEFAULT_MEMORY_SHARE * card.total_bytes) - taken
    kept: list[Allotment] = []
    plan = _fit(pooled, index, card, min(usual, ceiling), ceiling)
    for stage in sorted(optional, key=lambda x: x.role != "vision"):
        need = _allot(stage, index, card, _LEVELS[0])
        left = ceiling - need.total - card.process_bytes
        # No default is lowered, and no context cut, for an image model that nobody has asked for.
        levels = (_WHOLE_CONTEXT,) if _is_default_image_model(stage) else _LEVELS[:-2]
        if left >= 0 and not (beside := _fit(pooled, index, card, min(usual, left), left, levels)).shortfall:
            plan, ceiling, kept = beside, left, [*kept, need]
    left_out = [stage for stage in optional if all(stage is not x.stage for x in kept)]
    return replace(plan, allotments=[*plan.allotments, *kept], left_out=left_out)


def _fit(
    stages: Sequence[SizedStage],
    index: str,
    card: Card,
    usual: int,
    ceiling: int,
    levels: Sequence[_Level] = _LEVELS,
) -> CardPlan:
    """The first level that fits, with what is left given to the KV caches."""
    for level in levels:
        needs = [_allot(stage, index, card, level) for stage in stages]
        least = sum(x.total for x in needs)
        if least <= (ceiling if level.is_tight else usual):
            # Above the usual share, half of what is left stays free, since these are estimates.
            room = usual if least <= usual else (least + ceiling) // 2
            return CardPlan(index, card, list(_with_spare(needs, room - least)))
    # Only a KV cache is limited by a share, so any other stage may exceed one.
    is_limited = any(stage.has_cache or not stage.has_own_share for stage in stages)
    return CardPlan(index, card, needs, max(1, least - ceiling) if is_limited else 0)


def _with_spare(needs: Sequence[Allotment], spare: int) -> Iterator[Allotment]:
    """Each cache gets the same number of further tokens: a talker's sequence is as long as the thinker's."""
    growing = [x for x in needs if x.token_bytes and not x.stage.settings.kv_cache_memory_bytes]
    tokens = spare / sum(x.token_bytes for x in growing) if growing else 0
    for need in needs:
        grows = any(need is x for x in growing)
        yield replace(need, cache=need.cache + int(tokens * need.token_bytes)) if grows else need


def _allot(stage: SizedStage, index: str, card: Card, level: _Level) -> Allotment:
    """The least that the stage needs at this level."""
    footprint, size = stage.footprint or Footprint(), stage.value_bytes(card.auto_dtype)
    part, is_first = stage.part_on(index)
    lowered: dict[str, int] = {}

    def setting(name: str, default: int, limit: int | None) -> int:
        if given := getattr(stage.settings, name):
            return int(given)
        if limit and limit < default:
            lowered[name] = limit
        return lowered.get(name, default)

    weights, pictures = stage.weight_bytes(index, card), 0
    working = is_first * footprint.other_values * size + int(stage.has_cache * level.margin * weights)
    if (vision := footprint.pictures) and is_first:
        limit = level.picture_tokens and level.picture_tokens * vision.token_pixels
        tokens = setting("max_input_pixels", vision.default_pixels, limit) / vision.token_pixels
        pictures = math.ceil(tokens / _PROBE_TOKENS) * _PROBE_TOKENS * vision.token_values * size
    if footprint.stream_values:
        working += (
            setting("max_num_seqs", card.vocoder_batch, level.vocoder_batch) * footprint.stream_values * size
        )
    if footprint.kv_values:
        rows = setting("max_num_batched_tokens", card.step_tokens, level.step_tokens)
        logits = (
            is_first * setting("max_num_seqs", _DEFAULT_SEQUENCES, level.sequences) * footprint.vocabulary
        )
        is_quantized = stage.stored_bits or stage.settings.quantization == "int4"
        widened = (
            min(_WIDENED_BYTES, footprint.block_weights * size // footprint.layers) if is_quantized else 0
        )
        # Twice, because graphs have their own working memory.
        working += 2 * max(rows * footprint.step_values * size + widened, logits * _SAMPLER_BYTES_PER_LOGIT)
    token_bytes = (footprint.kv_values * part + is_first * footprint.state_values) * size
    cache = _least_cache(stage, token_bytes, card, level)
    return Allotment(stage, weights, pictures, working, *cache, lowered)


def _least_cache(stage: SizedStage, token_bytes: float, card: Card, level: _Level) -> tuple[int, float]:
    """Its bytes, and what a token costs of them. A stage leaves some of its room for the cache unused."""
    settings, footprint = stage.settings, stage.footprint or Footprint()
    if token_bytes and settings.kv_cache_memory_bytes:
        return settings.kv_cache_memory_bytes, token_bytes
    context = min(settings.max_model_len or level.context, footprint.max_positions)
    return math.ceil(context * token_bytes / card.cache_share), token_bytes / card.cache_share


def _share_bytes(stage: SizedStage, card: Card) -> int:
    return int((stage.settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE) * card.total_bytes)


def _processes(stage: SizedStage, index: str) -> int:
    """vLLM's workers are processes of their own, beside the stage's."""
    return 1 + (stage.role == "thinker" and stage.settings.engine == "vllm" and stage.cards[0] == index)


def _is_default_image_model(stage: SizedStage) -> bool:
    return stage.role == "diffusion" and stage.settings.image_model == DEFAULT_IMAGE_MODEL
