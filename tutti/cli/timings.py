"""A reply's `timings` as tables for a terminal."""

from typing import Any

from tutti.cli.terminal import milliseconds, table


def timings_table(timings: dict[str, Any]) -> str:
    stages: list[tuple[str, ...]] = [
        ("stage", "prepare", "queue", "first output", "total", "tokens", "tokens/s")
    ]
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
    return "\n\n".join([table(stages), table(hops), ", ".join(summary)])


def _stage_cells(stage: dict[str, Any]) -> tuple[str, ...]:
    working = stage["total_seconds"] - stage["queue_seconds"] - stage["prepare_seconds"]
    return (
        stage["role"],
        milliseconds(stage["prepare_seconds"]),
        milliseconds(stage["queue_seconds"]),
        milliseconds(stage.get("first_output_seconds")),
        milliseconds(stage["total_seconds"]),
        str(stage["tokens"]),
        f"{stage['tokens'] / working:.1f}" if working > 0 else "-",
    )
