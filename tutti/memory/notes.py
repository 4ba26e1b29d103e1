"""What a plan changes, in words. Stages log these, and `tutti doctor` prints them."""

from collections.abc import Iterator, Mapping

from tutti.memory.plan import CardPlan


def lowered_notes(role: str, lowered: Mapping[str, int]) -> Iterator[str]:
    if lowered:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in lowered.items())
        pictures = ". A larger picture is reduced, unless its request sets max_pixels"
        yield f"memory is short, so the {role} runs with {flags}{pictures * ('max_input_pixels' in lowered)}"


def left_out_notes(plan: CardPlan) -> Iterator[str]:
    for stage in plan.left_out:
        yield (
            f"no memory is kept for {stage.model}, which loads at first use into what is free then. If that "
            f"is too little, move it with --{stage.role}-device"
        )
