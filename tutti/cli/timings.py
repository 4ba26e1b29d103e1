"""A reply's `timings` as tables for a terminal."""

from typing import Any

from tutti.activities import Activity
from tutti.cli.terminal import milliseconds, table

_WAITS = {
    Activity.QUEUE_WAIT: "in queue",
    Activity.INPUT_WAIT: "for input",
    Activity.OUTPUT_WAIT: "for reader",
    Activity.PAUSED: "paused",
}
_GATEWAY_WAITS = {"admission_wait_seconds": "for admission", "client_wait_seconds": "for the client"}


def timings_table(timings: dict[str, Any]) -> str:
    stages: list[tuple[str, ...]] = [
        ("stage", "work", *_WAITS.values(), "first output", "total", "tokens", "tokens/s")
    ]
    if hearing := sum(stage.get(Activity.HEARING.field, 0) for stage in timings["stages"]):
        stages.append(("hearing", milliseconds(hearing), *["-"] * (len(stages[0]) - 2)))
    stages += [_stage_cells(stage) for stage in timings["stages"]]
    hops = [("hop", "messages", "bytes", "time")]
    hops += [
        (
            f"{hop['source']} -> {hop['target']}",
            str(hop["messages"]),
            f"{int(hop['bytes']):,}",
            milliseconds(hop["seconds"]),
        )
        for hop in timings["hops"]
    ]
    summary = [f"first text {milliseconds(timings.get('first_text_seconds'))}"]
    if "first_audio_seconds" in timings:
        summary.append(f"first audio {milliseconds(timings['first_audio_seconds'])}")
        summary.append(f"{timings['audio_seconds']:.1f} s of speech")
    summary += [f"total {milliseconds(timings['total_seconds'])}", f"seed {timings['seed']}"]
    return "\n\n".join([table(stages), table(hops), _verdict(timings) + ", ".join(summary)])


def _verdict(timings: dict[str, Any]) -> str:
    """A line that names the bottleneck, or nothing if the server is too old to say."""
    if not timings.get("bottleneck"):
        return ""
    waits = [f"waited {milliseconds(timings[x])} {text}" for x, text in _GATEWAY_WAITS.items() if timings[x]]
    return ", ".join([f"bottleneck: {timings['bottleneck']}", *waits]) + "\n"


def _stage_cells(stage: dict[str, Any]) -> tuple[str, ...]:
    work = stage.get(Activity.WORK.field)
    return (
        stage["role"],
        milliseconds(work),
        *(milliseconds(stage.get(wait.field)) for wait in _WAITS),
        milliseconds(stage.get("first_output_seconds")),
        milliseconds(stage["total_seconds"]),
        str(stage["tokens"]),
        f"{stage['tokens'] / work:.1f}" if work else "-",
    )
