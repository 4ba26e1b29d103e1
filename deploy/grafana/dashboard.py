"""The dashboard's source. `python deploy/grafana/dashboard.py` writes dashboards/tutti.json from it."""

import json
from pathlib import Path
from typing import Any

Panel = dict[str, Any]

TARGET = Path(__file__).parent / "dashboards" / "tutti.json"
_SOURCE = {"type": "prometheus", "uid": "prometheus"}
_COLUMNS, _HEIGHT = 24, 7
_STAGE, _REPLICA = "{{stage}}", "{{stage}} {{instance}}"


def or_from_gateway(query: str) -> str:
    """Where no stage is scraped, as under `tutti serve`, the gateway's copies of their metrics stand in."""
    copies = query.replace("tutti_replica_", "tutti_stage_")
    return f"({query} or {copies} unless on () tutti_replica_serving)"


_BUSY = or_from_gateway("avg by (stage) (rate(tutti_replica_busy_seconds_total[1m]))")
_WAITING = or_from_gateway("avg by (stage) (avg_over_time(tutti_replica_requests_waiting[1m]))")
# A stage that batches is as busy with one request as with many, so its queue length counts too.
BOTTLENECK = f'topk(1, {_BUSY} + {_WAITING} > 0.5) or on () label_replace(vector(0), "stage", "none", "", "")'


def rate(name: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(tutti_{name}[$__rate_interval]))"


def quantile(name: str, by: str = "", share: float = 0.95) -> str:
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', f'le, {by}' if by else 'le')})"


def panel(kind: str, title: str, text: str, unit: str, queries: dict[str, str], **limits: float) -> Panel:
    """`queries` maps each legend to its expression."""
    is_graph = kind == "timeseries"
    targets = [
        {"refId": letter, "expr": query, "legendFormat": legend, "instant": not is_graph, "range": is_graph}
        for letter, (legend, query) in zip("ABCD", queries.items(), strict=False)
    ]
    return {
        "type": kind,
        "title": title,
        "description": text,
        "datasource": _SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": {"unit": unit, "min": 0, **limits}, "overrides": []},
    }


def graph(title: str, text: str, unit: str, queries: dict[str, str], **limits: float) -> Panel:
    return panel("timeseries", title, text, unit, queries, **limits)


def spread(title: str, text: str, unit: str, name: str) -> Panel:
    return graph(title, text, unit, {"median": quantile(name, share=0.5), "p95": quantile(name)})


def now(kind: str, title: str, text: str, unit: str, query: str, colours: dict[float, str]) -> Panel:
    """Shows the current value for each stage. `colours` maps each threshold to its colour."""
    made = panel(kind, title, text, unit, {_STAGE: query}, **({"max": 1} if unit == "percentunit" else {}))
    steps = [{"color": colour, "value": value or None} for value, colour in colours.items()]
    made["fieldConfig"]["defaults"] |= {
        "color": {"mode": "thresholds"},
        "thresholds": {"mode": "absolute", "steps": steps},
        "displayName": "${__field.labels.stage}",
    }
    options = {"reduceOptions": {"calcs": ["lastNotNull"]}, "orientation": "horizontal"}
    looks = {"textMode": "name", "colorMode": "background"} if kind == "stat" else {"displayMode": "basic"}
    return made | {"options": options | looks}


def bottleneck() -> list[Panel]:
    full = {0: "green", 0.7: "orange", 0.9: "red"}
    queued = {0: "green", 0.5: "orange", 2: "red"}
    serving = 'min by (stage) (tutti_stage_replicas{state="serving"})'
    verdict = (
        "The stage with the most busy share plus waiting requests for each replica, over a minute. "
        "None while all are under half. Red means that requests queue for it: add a replica."
    )
    return [
        now("stat", "Bottleneck", verdict, "none", BOTTLENECK, {0: "green", 0.5: "orange", 1.5: "red"}),
        now("bargauge", "Busy", "The share of the last minute spent computing.", "percentunit", _BUSY, full),
        now("bargauge", "Waiting for each replica", "Have input, but no room.", "short", _WAITING, queued),
        now("bargauge", "Replicas serving", "As gateways see it.", "short", serving, {0: "red", 1: "green"}),
    ]


def listeners() -> list[Panel]:
    # Each gateway counts its own listeners, and sees the capacity of all the stages.
    calls = {
        "listening {{queue}}": "sum by (queue) (tutti_speech_listeners)",
        "capacity {{queue}}": "max by (queue) (tutti_speech_capacity)",
    }
    waiting = {
        "first sound held": "sum(tutti_speech_held)",
        "in the queue": "sum(tutti_admission_waiting)",
    }
    text = "Live spoken replies that are being made, and how many the stages can serve, as they measure it."
    return [
        graph("Calls in progress against capacity", text, "short", calls),
        graph("Newcomers that wait", "If they often do, add a replica of the bottleneck.", "short", waiting),
    ]


def experience() -> list[Panel]:
    return [
        spread("Time to first token", "From the request's arrival.", "s", "time_to_first_token_seconds"),
        spread("Time to first audio", "From the request's arrival.", "s", "time_to_first_audio_seconds"),
        spread("Time between tokens", "Each gap in a reply's text.", "s", "time_between_tokens_seconds"),
        spread("Real-time factor", "Seconds taken for a second of speech.", "none", "real_time_factor"),
    ]


def latency(prefix: str, by: str) -> list[tuple[str, str, str]]:
    """The title, description and query of each panel."""
    parts = {
        "queue": ("Queue", "Waiting before work began."),
        "first_output": ("First output", "From the first input."),
    }
    return [
        (f"{title}, p95", text, quantile(f"{prefix}_{name}_seconds", by))
        for name, (title, text) in parts.items()
    ]


def mean_time(prefix: str, by: str, activities: str) -> str:
    spent = rate(f'{prefix}_time_seconds_total{{activity=~"{activities}"}}', by)
    return f"{spent} / {rate(f'{prefix}_latency_seconds_count', by)}"


def reply_time() -> list[Panel]:
    """The figures of `tutti ask --timings` and the playground's timeline, as means."""
    parts = {"{{part}}": rate("bottlenecks_total", "part")}
    hearing = mean_time("stage", "stage", "hearing")
    work = {"hearing": f"{hearing} > 0", _STAGE: mean_time("stage", "stage", "work")}
    names = {
        "queue_wait": "in queue",
        "input_wait": "for input",
        "output_wait": "for reader",
        "paused": "paused",
    }
    waits = {f"{_STAGE} {text}": mean_time("stage", "stage", name) for name, text in names.items()}
    return [
        graph("Bottleneck of each reply", "Replies a second, by what held them longest.", "reqps", parts),
        graph("Work", "The mean for a call, with hearing apart from the thinker.", "s", work),
        graph("Waiting", "The mean for a call. Only the queue counts against the stage.", "s", waits),
        *(graph(title, text, "s", {_STAGE: query}) for title, text, query in latency("stage", "stage")),
    ]


def throughput() -> list[Panel]:
    requests = {"{{route}}": rate('requests_total{outcome="ok"}', "route")}
    tokens = {_STAGE: rate("stage_tokens_total", "stage")}
    speech = {"speech": rate("audio_seconds_total")}
    return [
        graph("Requests answered", "Each second.", "reqps", requests),
        graph("Requests in flight", "At all gateways.", "short", {"open": "sum(tutti_requests_in_flight)"}),
        graph("Tokens a second", "Tokens, rows or steps that each stage made.", "short", tokens),
        graph("Speech made", "Seconds each second: the listeners that it would feed.", "short", speech),
    ]


def transfers() -> list[Panel]:
    sizes, times = rate("transfer_bytes_total", "hop"), quantile("transfer_seconds", "hop")
    return [
        graph("Bytes over each hop", "Through the gateway.", "Bps", {"{{hop}}": sizes}),
        graph("Time over each hop, p95", "For one message, on the gateway's clock.", "s", {"{{hop}}": times}),
    ]


def errors() -> list[Panel]:
    outcomes = {"{{outcome}}": rate('requests_total{outcome!="ok"}', "outcome")}
    causes = {"{{stage}} {{cause}}": f"{rate('errors_total', 'stage, cause')} > 0"}
    retries = {_STAGE: rate("retries_total", "stage")}
    underruns = {"underruns": rate("playback_underruns_total")}
    return [
        graph("Requests not answered", "Refused, failed, or left by their clients.", "reqps", outcomes),
        graph("Errors by cause", "And by where they arose. Empty while there are none.", "reqps", causes),
        graph("Retries", "Calls that were moved to another replica.", "reqps", retries),
        graph("Playback underruns a second", "A listener ran out of sound.", "short", underruns),
    ]


def replicas() -> list[Panel]:
    def each(name: str) -> str:
        return rate(f"replica_{name}", "stage, instance")

    def one(title: str, text: str, unit: str, query: str) -> Panel:
        limits = {"max": 1} if unit == "percentunit" else {}
        return graph(title, text, unit, {_REPLICA: or_from_gateway(query)}, **limits)

    def hits(cache: str) -> str:
        return f"{each(f'{cache}_cache_hits_total')} / {each(f'{cache}_cache_queries_total')}"

    batch = f"{each('batch_size_sum')} / {each('batch_size_count')}"
    work = mean_time("replica", "stage, instance", "work|hearing")
    return [
        one("Busy", "The share of time spent computing.", "percentunit", each("busy_seconds_total")),
        one("Waiting", "Requests that have input, but no room.", "short", "tutti_replica_requests_waiting"),
        one("Batch size", "The mean number of requests in a step.", "short", batch),
        graph("Calls", "All that ended, each second.", "reqps", {_REPLICA: each("requests_total")}),
        one("Tokens a second", "Tokens, rows or steps.", "short", each("tokens_total")),
        graph("Errors", "Failed or refused calls.", "reqps", {_REPLICA: each("errors_total")}),
        one("Work", "The mean for a call, hearing included. Waiting is left out.", "s", work),
        *(one(title, text, "s", query) for title, text, query in latency("replica", "stage, instance")),
        one("KV cache in use", "Of its blocks.", "percentunit", "tutti_replica_kv_cache_usage_ratio"),
        one("Preemptions", "Requests put back for want of cache.", "reqps", each("preemptions_total")),
        one("Device memory", "On a CPU, resident memory.", "bytes", "tutti_replica_device_memory_used_bytes"),
        one("Prefix cache hits", "Of prompt tokens.", "percentunit", hits("prefix")),
        one("Media cache hits", "Of pictures, videos and sounds.", "percentunit", hits("media")),
    ]


def dashboard() -> dict[str, Any]:
    rows = [
        ("Which stage is the bottleneck right now?", bottleneck(), 4),
        ("Is there room for another listener?", listeners(), 2),
        ("Latency that clients see", experience(), 4),
        ("Latency of each stage", reply_time(), 3),
        ("Throughput", throughput(), 4),
        ("Transfers", transfers(), 2),
        ("Errors", errors(), 4),
        ("Each replica", replicas(), 3),
    ]
    panels: list[Panel] = []
    top = 0
    for title, members, across in rows:
        place = {"x": 0, "y": top, "w": _COLUMNS, "h": 1}
        panels.append({"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": place})
        top += 1
        for first in range(0, len(members), across):
            line = members[first : first + across]
            width = _COLUMNS // len(line)
            for column, member in enumerate(line):
                panels.append(member | {"gridPos": {"x": column * width, "y": top, "w": width, "h": _HEIGHT}})
            top += _HEIGHT
    return {
        "uid": "tutti",
        "title": "Tutti",
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "10s",
        "time": {"from": "now-15m", "to": "now"},
        "panels": [{"id": number, **member} for number, member in enumerate(panels, 1)],
    }


if __name__ == "__main__":
    TARGET.write_text(json.dumps(dashboard(), indent=2) + "\n")
