"""`tutti bench`: a load test."""

import argparse
import asyncio
import dataclasses
import itertools
import json
import math
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from tutti.batch.attach import Attached
from tutti.batch.rows import asking, read_rows, with_defaults
from tutti.bench.load import at_concurrency, at_rate, summarize
from tutti.bench.measure import Measurement
from tutti.bench.prompts import natural_prompts
from tutti.cli.server import add_server_arguments
from tutti.cli.terminal import harmless, milliseconds, table
from tutti.errors import SetupError, TuttiError, file_errors
from tutti.flags import explained
from tutti.rest import Json, answer_of, base_url, client_options, reaching
from tutti.settings import DoorSettings, count, json_object

_TIMES = {
    "first token": "first_token_seconds",
    "first audio": "first_audio_seconds",
    "end to end": "end_to_end_seconds",
}
_COLUMNS = ("mean", "p50", "p90", "p99", "max")
_ERRORS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, number = parser.add_argument, explained(count)
    load = parser.add_mutually_exclusive_group().add_argument
    load("--concurrency", type=number, default=1, metavar="N", help="parallel clients (default: 1)")
    load("--rate", type=explained(_rate), metavar="N", help="instead: requests a second, at random times")
    add("--requests", type=number, metavar="N", help="how many (default: 4 for each client, and at least 16)")
    add(
        "--prompts", type=Path, metavar="FILE", help="as `tutti batch` reads it (default: built-in questions)"
    )
    add("--speech", action="store_true", help="ask for speech too")
    add("--voice", default="alloy", help="for --speech (default: alloy)")
    add("--max-tokens", type=number, default=64, metavar="N", help="the most in a reply (default: 64)")
    add("--ignore-eos", action="store_true", help="make every reply that long")
    add("--extra-body", type=explained(json_object), default="{}", metavar="JSON", help="more fields to send")
    add("--timeout", type=number, default=600, metavar="SECONDS", help="the read timeout (default: 600)")
    add("--seed", type=int, metavar="N", help="fixes the built-in questions and the arrival times")
    add("--json", type=Path, metavar="FILE", help="also write the figures, and each request's; - for stdout")
    add("--model", help="(default: the first that the server lists)")
    add_server_arguments(parser, DoorSettings().url)


def run(args: argparse.Namespace) -> int:
    to_stdout = str(args.json) == "-"
    if args.json and not to_stdout:
        _write(args.json, "", "a")  # Report a bad path before the run.
    settings, measurements, seconds = asyncio.run(_run(args))
    summary = summarize(measurements, seconds)
    report = json.dumps(
        {**settings, **summary, "each": list(map(dataclasses.asdict, measurements))}, indent=1
    )
    print(report if to_stdout else _table(summary))
    if args.json and not to_stdout:
        _write(args.json, report + "\n", "w")
    return 1 if summary["failed"] else 0


async def _run(args: argparse.Namespace) -> tuple[Json, list[Measurement], float]:
    url = base_url(args.url or DoorSettings().url)
    # A new seed each time, or a second run would find its prompts in the server's cache.
    seed = secrets.randbits(32) if args.seed is None else args.seed
    options = client_options(url, args.api_key, args.ssl_ca_certs) | {"timeout": args.timeout}
    async with httpx.AsyncClient(**options) as client:
        model = args.model or await _first_model(client)
        bodies = _bodies(args, model, seed)
        (warm_up,) = await at_concurrency(client, [_body(args, model, asking("Hello!"), Path())], 1)
        if warm_up.error:
            raise TuttiError(f"The request to warm up failed: {warm_up.error}")
        start = time.perf_counter()
        if args.rate:
            measurements = await at_rate(client, bodies, args.rate, seed)
        else:
            measurements = await at_concurrency(client, bodies, args.concurrency)
    load = {"rate": args.rate} if args.rate else {"concurrency": args.concurrency}
    return {"url": url, "model": model, **load, "seed": seed}, measurements, time.perf_counter() - start


async def _first_model(client: httpx.AsyncClient) -> str:
    with reaching(client.base_url):
        models = answer_of(await client.get("/v1/models")).get("data")
    if not models:
        raise SetupError(f"{client.base_url} lists no model. Give --model.")
    return str(models[0]["id"])


def _bodies(args: argparse.Namespace, model: str, seed: int) -> list[bytes]:
    """All are encoded before the clock starts."""
    wanted = args.requests or max(16, 4 * args.concurrency)
    distinct = list(itertools.islice(_distinct_bodies(args, model, seed), wanted))
    return list(itertools.islice(itertools.cycle(distinct), wanted))


def _distinct_bodies(args: argparse.Namespace, model: str, seed: int) -> Iterator[bytes]:
    if args.prompts is None:
        yield from (_body(args, model, asking(prompt), Path()) for prompt in natural_prompts(seed))
        return
    for row in read_rows(args.prompts):
        try:
            if row.problem:
                raise TuttiError(row.problem)
            yield _body(args, model, row.body, args.prompts.parent)
        except TuttiError as error:
            raise SetupError(f"{args.prompts}, line {row.line}: {error.message}") from None


def _body(args: argparse.Namespace, model: str, request: Json, folder: Path) -> bytes:
    defaults: Json = {"modalities": ["text"], "max_tokens": args.max_tokens}
    if args.ignore_eos:
        defaults["ignore_eos"] = True
    if args.speech:
        defaults |= {"modalities": ["text", "audio"], "audio": {"voice": args.voice}}
    extra = json.loads(args.extra_body)
    body = with_defaults(request | extra, defaults)
    if isinstance(body.get("audio"), dict):
        body["audio"] = body["audio"] | {"format": "pcm16"}  # For raw PCM, the size gives the duration.
    body |= {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    # A null in --extra-body removes a field.
    body |= {name: value for name, value in extra.items() if name != "audio" or value is None}
    return Attached({name: value for name, value in body.items() if value is not None}, folder).encode()


def _table(summary: Json) -> str:
    rows: list[tuple[str, ...]] = [("", *_COLUMNS)]
    rows += [
        (name, *(milliseconds(summary[key][x]) for x in _COLUMNS))
        for name, key in _TIMES.items()
        if summary[key]
    ]
    lines = [
        f"{summary['requests']} requests in {summary['seconds']:.1f} s, {summary['failed']} failed",
        f"{summary['requests_per_second']:.2f} requests/s, {summary['tokens_per_second']:.1f} tokens/s",
    ]
    if factor := summary["real_time_factor"]:
        rows.append(("real-time factor", *(f"{factor[x]:.3f}" for x in _COLUMNS)))
        lines[-1] += f", {summary['audio_seconds_per_second']:.2f} s of speech/s"
        lines.append(
            f"{summary['underruns']} underruns in {summary['requests_with_underruns']} requests, "
            f"{summary['underrun_seconds']:.2f} s of silence in all"
        )
    lines += [
        harmless(f"{times} × {error}") for error, times in list(summary["errors"].items())[:_ERRORS_SHOWN]
    ]
    return "\n".join([table(rows), "", *lines] if len(rows) > 1 else lines)


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("must be a number above 0")
    return float(text)


def _write(path: Path, text: str, mode: str) -> None:
    with file_errors(f"Cannot write {path}", "Choose another --json."), path.open(mode) as file:
        file.write(text)
