"""Why stages do not fit their cards, and what would. Each remedy is planned before it is offered."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tutti.catalogue import SPEECH_ROLES
from tutti.families import installed
from tutti.memory.card import GIB, Card
from tutti.memory.plan import CardPlan, plan_cards
from tutti.memory.sizing import SizedStage, bits_per_weight
from tutti.quantization import Quantization, Scheme

Stages = Sequence[SizedStage]
# What to do, and the stages after that is done.
_Remedy = tuple[str, Stages]
CanRun = Callable[[Quantization], bool]

_AWQ = Quantization("awq", (Scheme("int", 4, 128, symmetric=False),))
_INT8 = Quantization("modelslim", (Scheme("int", 8, int8_inputs=True),))
_MAX_CARDS = 8
_VOCODER_BATCH = 4
_LIMITS = (
    "kv_cache_memory_bytes",
    "max_model_len",
    "max_input_pixels",
    "max_num_batched_tokens",
    "max_num_seqs",
)


def refusal(stages: Stages, plan: CardPlan, device: str, can_run: CanRun) -> str:
    """`device` is the kind of card, as --device names it."""
    loaded = [x for x in plan.allotments if not x.stage.settings.background]
    models = dict.fromkeys(x.stage.model for x in loaded if x.weights)
    subject = " and ".join(models) + (" do" if len(models) > 1 else " does")
    weights = ", ".join(f"{x.stage.role} {gibibytes(x.weights)}" for x in loaded if x.weights)
    cache = " and the smallest KV cache" if any(x.cache for x in loaded) else ""
    problem = (
        f"{subject} not fit on {device}:{plan.index}, which has {gibibytes(plan.card.total_bytes)}. The "
        f"weights are: {weights}. With working memory{cache}, it is {gibibytes(plan.shortfall)} short."
    )
    if found := remedies(stages, plan.card, device, can_run):
        return "\n  - ".join([f"{problem} Any of these fits:", *found])
    return f"{problem} Choose a smaller model or a larger card. `tutti doctor` lists the models that fit."


def remedies(stages: Stages, card: Card, device: str, can_run: CanRun) -> list[str]:
    def fitting(candidates: Iterator[_Remedy]) -> Iterator[_Remedy]:
        return (each for each in candidates if not any(x.shortfall for x in plan_cards(each[1], card)))

    def on_this_card(stages: Stages) -> Iterator[_Remedy]:
        yield from _fewer_demands(stages)
        yield from _fewer_bits(stages, can_run)
        yield from _fewer_stages(stages, card)

    def on_fewest_cards(stages: Stages) -> Iterator[_Remedy]:
        return itertools.islice(fitting(_more_cards(stages, device)), 1)

    def with_fewer_bits(then: Callable[[Stages], Iterator[_Remedy]]) -> Iterator[_Remedy]:
        for first, smaller in _fewer_bits(stages, can_run):
            yield from ((f"{first}, together with {second}", after) for second, after in then(smaller))

    found, spread = list(fitting(on_this_card(stages))), list(on_fewest_cards(stages))
    if not found:
        found = list(fitting(with_fewer_bits(lambda smaller: _fewer_stages(smaller, card))))
        plain_count = _card_count(spread[0][1]) if spread else _MAX_CARDS + 1
        spread += [x for x in with_fewer_bits(on_fewest_cards) if _card_count(x[1]) < plain_count]
    return [text for text, _ in found + spread]


def _card_count(stages: Stages) -> int:
    return len({card for x in stages for card in x.cards} - {"cpu"})


def host_warning(stages: Stages, memory: int) -> str:
    """What to do if the weights of stages on a CPU exceed its memory. Empty if they fit."""

    def weights(stages: Stages) -> int:
        return sum(x.host_weight_bytes for x in stages if not x.settings.background)

    if weights(stages) <= memory:
        return ""
    decoders = [x for x in stages if x.has_cache and x.settings.engine == "native"]
    rounded = [x.with_settings(quantization="int4") if x in decoders else x for x in stages]
    choices = {
        "--quantization int4": rounded,
        "--text-only": [x for x in stages if x.role not in SPEECH_ROLES],
        "--quantization int4 --text-only": [x for x in rounded if x.role not in SPEECH_ROLES],
    }
    fitting = (f"Add {flags}." for flags, after in choices.items() if after and weights(after) <= memory)
    problem = f"The weights take {gibibytes(weights(stages))}, and this machine has {gibibytes(memory)}."
    return f"{problem} {next(fitting, 'Choose a smaller model.')}"


def _fewer_demands(stages: Stages) -> Iterator[_Remedy]:
    # A vocoder's memory is in proportion to its batch, so a value that suits a thinker is far too large.
    if any(x.role == "code2wav" and (x.settings.max_num_seqs or 0) > _VOCODER_BATCH for x in stages):
        smaller = [
            x.with_settings(max_num_seqs=_VOCODER_BATCH) if x.role == "code2wav" else x for x in stages
        ]
        yield f"--code2wav-max-num-seqs {_VOCODER_BATCH}", smaller
    for name in ("gpu_memory_utilization", *_LIMITS):
        given = [x for x in stages if getattr(x.settings, name) and x.footprint]
        if given:
            freed = [x.with_settings(**{name: None}) if x in given else x for x in stages]
            if name == "gpu_memory_utilization":
                freed = [replace(x, has_own_share=False) if x.footprint else x for x in freed]
            yield f"no --{name.replace('_', '-')}", freed
    if any(x.settings.dtype == "float32" for x in stages):
        yield "no --dtype float32", [x.with_settings(dtype="auto") for x in stages]


def _fewer_bits(stages: Stages, can_run: CanRun) -> Iterator[_Remedy]:
    plain = [x for x in stages if x.role == "thinker" and x.has_cache and not x.quantization]
    if not plain:
        return
    for edition, what in ((_AWQ, _awq_edition(plain)), (_INT8, "an edition in 8 bits, such as W8A8")):
        if can_run(edition):
            bits = bits_per_weight(edition.schemes[0])
            yield what, [replace(x, stored_bits=bits) if x in plain else x for x in stages]
    if plain[0].settings.engine == "native" and plain[0].settings.quantization != "int4" and can_run(_AWQ):
        yield "--quantization int4", [x.with_settings(quantization="int4") for x in stages]


def _awq_edition(thinkers: Stages) -> str:
    sizes = (size for spec in installed().specs.values() for size in spec.sizes)
    names = [x.awq_edition for x in sizes if x.awq_edition and any(x.name == y.model for y in thinkers)]
    return "an edition in 4 bits" + (f", such as {' and '.join(names)}" if names else " (AWQ or GPTQ)")


def _fewer_stages(stages: Stages, card: Card) -> Iterator[_Remedy]:
    loaded = [x for x in stages if not x.settings.background and x.cards != ["cpu"]]
    roles = {x.role for x in loaded}
    if "thinker" in roles and roles & {*SPEECH_ROLES}:
        yield "--text-only", [x for x in stages if x.role not in SPEECH_ROLES]
    if any(x.role == "code2wav" and x.footprint for x in loaded):
        on_cpu = _moved(stages, ["code2wav"], "cpu")
        yield "--code2wav-device cpu, which may be slower than real time", on_cpu
    if image_stages := [x for x in loaded if x.role == "diffusion"]:
        for parts in ("encoder", "all"):
            host = gibibytes(sum(_offloaded_bytes(x, parts, card) for x in image_stages))
            offloaded = [x.with_settings(image_offload=parts) for x in stages]
            yield f"--image-offload {parts}, which takes {host} of the host's memory", offloaded
    if len(models := dict.fromkeys(x.settings.model for x in loaded)) > 1:
        for model in models:
            yield f"a server without {model}", [x for x in stages if x.settings.model != model]


def _offloaded_bytes(stage: SizedStage, parts: str, card: Card) -> int:
    weights = stage.footprint.offloaded.get(parts, 0) if stage.footprint else 0
    return weights * stage.value_bytes(card.auto_dtype)


def _more_cards(stages: Stages, device: str) -> Iterator[_Remedy]:
    """The fewest cards come first."""
    others = dict.fromkeys(x.role for x in stages if x.role != "thinker" and not x.settings.background)
    on_vllm = [x for x in stages if x.role == "thinker" and x.settings.engine == "vllm"]
    for count in range(2, _MAX_CARDS + 1) if any(x.role == "thinker" for x in stages) else ():
        cards = [f"{device}:{index}" for index in range(count)]
        last = _moved(stages, {x.role for x in stages} - {"thinker"}, cards[-1])
        apart = "".join(f" --{role}-device {cards[-1]}" for role in others)
        choices = [("--thinker-device", cards[:-1], apart)] if others else []
        for flag, own, flags in (*choices, ("--device", cards, "")):
            if not all(x.can_divide_heads(len(own)) for x in on_vllm):
                continue
            ranks = f" --thinker-tensor-parallel-size {len(own)}" if on_vllm else ""
            listed = ",".join(own)
            after = _moved(last, ["thinker"], listed, len(own) if on_vllm else 1)
            yield f"{count} such cards: {flag} {listed}{ranks}{flags}", after


def _moved(stages: Stages, roles: Sequence[str] | set[str], device: str, ranks: int = 1) -> Stages:
    changes = {"device": device, "tensor_parallel_size": ranks}
    return [x.with_settings(**changes) if x.role in roles else x for x in stages]


def gibibytes(count: float) -> str:
    return f"{count / GIB:.1f} GiB" if count >= GIB / 10 else f"{max(1, round(count / (1 << 20)))} MiB"
