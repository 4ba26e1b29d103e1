"""`tutti doctor MODEL`: the memory plan, for this machine's devices or for a card that is elsewhere."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tutti import plugins
from tutti.errors import SetupError, quoted
from tutti.memory import advice, host_memory, notes
from tutti.memory.card import GIB, Card
from tutti.memory.plan import Allotment, CardPlan, plan_card
from tutti.memory.sizing import SizedStage, size_stage
from tutti.settings import listed
from tutti.stage_plan import PlacedStage
from tutti_runtime.backends import DEFAULT_CARD, kind_of, select_backend
from tutti_runtime.doctor.printing import say, section
from tutti_runtime.stage.memory import cards_by_index, check_can_run

_HEADER = ["", "weights", "pictures", "working", "KV cache", "context"]
_SOLD_AS = (
    "A card can have a tenth less than it is sold as: an L4 of 24 GB has 22 GiB. For an exact plan, give "
    "--card-memory the MiB that nvidia-smi or npu-smi shows."
)


@dataclass(frozen=True)
class _Device:
    # As --device takes it, without the index.
    name: str
    kind: Any
    card: Card


def report_plan(placed: Sequence[PlacedStage], card_bytes: int | None) -> bool:
    """Prints the plan, and returns whether everything fits. `card_bytes` stands for this machine's cards."""
    logging.getLogger("tutti_runtime").setLevel(logging.WARNING)
    devices: dict[str, _Device] = {}
    stages = [_on_its_device(size_stage(stage), card_bytes, devices) for stage in placed]
    if card_bytes and not devices:
        raise SetupError(
            f"--card-memory plans for a card, but --device is {placed[0].settings.device}, which has no "
            "plan. Leave out one of the two."
        )
    fits = True
    for index, device in sorted(devices.items(), key=lambda item: int(item[0])):
        plan = plan_card(stages, index, device.card)
        section(f"{device.name}:{index}, {advice.gibibytes(device.card.total_bytes)}", list(_table(plan)))
        if plan.shortfall:
            _say_refusal(stages, plan, device)
        else:
            _say_notes(plan)
        fits &= not plan.shortfall
    if on_host := [stage for stage in stages if stage.cards == ["cpu"]]:
        _report_host(on_host)
    if fits and devices:
        say("It fits. Sizes are in GiB. Working memory is an estimate: a stage measures its own.")
        if card_bytes and card_bytes % GIB == 0:
            say(_SOLD_AS)
    return fits


def _on_its_device(stage: SizedStage, card_bytes: int | None, devices: dict[str, _Device]) -> SizedStage:
    """The stage with `auto` resolved. Adds its cards to `devices`, and raises if they would refuse it."""
    try:
        cards = _real_cards(stage) if card_bytes is None else _imagined_cards(stage, card_bytes)
    except SetupError:
        if not stage.settings.background:
            raise
        cards = {}  # The server would start, and only the first request for this stage would fail.
    devices |= cards
    return stage if cards else stage.with_settings(device="cpu")


def _real_cards(stage: SizedStage) -> dict[str, _Device]:
    backend = select_backend(stage.settings, stage=(stage.role, stage.family))
    check_can_run(stage, kind := type(backend))
    return {x: _Device(backend.flag_name, kind, card) for x, card in cards_by_index(stage, backend).items()}


def _imagined_cards(stage: SizedStage, card_bytes: int) -> dict[str, _Device]:
    named = listed(DEFAULT_CARD if stage.settings.device == "auto" else stage.settings.device)
    name = kind_of(named, stage.settings, stage.role)
    kind = plugins.load("backends", name, "device")
    if not (card := kind.imagined_card(card_bytes) if isinstance(kind, type) else None):  # type: ignore[attr-defined]
        return {}
    _check_indices(name, named)
    device = _Device(name, kind, card)
    if reason := device.kind.refusal(stage.role, stage.family, stage.settings):
        raise SetupError(reason)
    if stage.settings.quantization == "int8" and not device.kind.has_int8:
        raise SetupError(f"--quantization int8 does not run on {name}. Choose int4, or an edition in 8 bits.")
    check_can_run(stage, device.kind)
    return dict.fromkeys(stage.cards, device)


def _check_indices(name: str, devices: Sequence[str]) -> None:
    """A back end checks these as it opens its cards."""
    indices = [device.partition(":")[2] or "0" for device in devices]
    flag = f"--device {quoted(','.join(devices))}"
    if not all(index.isdecimal() for index in indices):
        raise SetupError(f"{flag} names no card. Give its number, as in {name}:0.")
    if len(set(indices)) < len(indices):
        raise SetupError(f"{flag} names a device twice. Name each once.")


def _table(plan: CardPlan) -> Iterator[list[str]]:
    yield _HEADER
    for line in plan.allotments:
        sizes = (line.weights, line.pictures, line.working, line.cache)
        title = _title(line, plan)
        yield [title, *(f"{size / GIB:7.2f}" if size else "" for size in sizes), _context(line, plan)]
    driver = plan.processes * plan.card.process_bytes
    yield ["the driver", "", "", f"{driver / GIB:7.2f}", "", ""]


def _title(line: Allotment, plan: CardPlan) -> str:
    has_several = len({x.stage.settings.model for x in plan.allotments}) > 1
    return line.stage.role + (f" of {line.stage.settings.names[0]}" if has_several else "")


def _context(line: Allotment, plan: CardPlan) -> str:
    stage = line.stage
    if stage.settings.background:
        return "kept free until first use"
    if not stage.footprint:
        share = plan.share(stage)
        return f"a fixed share of {share}" if stage.has_own_share else "small"
    context = min(line.tokens, stage.settings.max_model_len or stage.footprint.max_positions)
    return f"{context:,} (cache of {line.tokens:,} tokens)" if stage.has_cache else ""


def _say_refusal(stages: Sequence[SizedStage], plan: CardPlan, device: _Device) -> None:
    settings = plan.allotments[0].stage.settings
    problem, *remedies = advice.refusal(
        stages, plan, device.name, lambda x: not device.kind.quantization_refusal(x, settings)
    ).split("\n")
    say(problem)
    say("\n".join([*remedies, ""]), wraps=False)  # A remedy's flags are copied together.


def _say_notes(plan: CardPlan) -> None:
    lowered = (note for x in plan.allotments for note in notes.lowered_notes(_title(x, plan), x.lowered))
    if found := [f"{note[0].upper()}{note[1:]}." for note in (*lowered, *notes.left_out_notes(plan))]:
        say("\n".join([*found, ""]))


def _report_host(stages: Sequence[SizedStage]) -> None:
    memory = host_memory.total_bytes()
    weights = {x: x.host_weight_bytes for x in stages if x.footprint}
    rows = [
        [x.role, advice.gibibytes(size), "at first use" if x.settings.background else ""]
        for x, size in weights.items()
    ]
    section(f"cpu, {advice.gibibytes(memory)}", [["", "weights", ""], *rows])
    if warning := advice.host_warning(stages, memory):
        say(f"{warning}\n")
    else:
        say("The weights fit in the memory. The KV caches and working memory come on top.\n")
