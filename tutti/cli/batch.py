"""`tutti batch`: a file of questions."""

import argparse
import asyncio
import collections
import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm

from tutti.batch.job import Job, Options, silent_server
from tutti.batch.results import RESULTS, Results
from tutti.batch.rows import Row, place_of, read_rows
from tutti.cli.server import add_server_arguments, add_stage_arguments, gateway, serves, stage_overrides
from tutti.cli.terminal import harmless, table
from tutti.errors import SetupError, TuttiError, quoted
from tutti.flags import add_flags, explained, read_flags
from tutti.rest import Json, answer_of, client_options, reaching
from tutti.settings import NO_MODEL, ComputeSettings, ModelSettings, count, seconds
from tutti.supervisor import Supervisor

# These also affect the requests, so they are allowed with a server that is already running.
_FOR_ANY_SERVER = ("model", "voice", "text_only")
# These change no answer, and are often set in the environment, so a running server will still do.
_WEIGHT_CACHE = ("weight_cache_dir", "weight_cache_bytes")


@dataclasses.dataclass(frozen=True)
class Source:
    """The rows of a job. They are read again for each pass, so that they need not fit in memory."""

    read: Callable[[], Iterator[Row]]
    count: int
    # Their paths are relative to it.
    folder: Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE --output-dir DIR [options]"
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="prompts, JSON lines, a JSON array, CSV or TSV"
    )
    add_job_arguments(parser)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add, number = parser.add_argument, explained(count)
    add("--output-dir", "--output_dir", "-o", type=Path, required=True, metavar="DIR", help="for the results")
    add("--concurrency", type=number, default=32, metavar="N", help="parallel requests (default: 32)")
    add(
        "--patience",
        type=explained(seconds),
        default=900,
        metavar="SECONDS",
        help="how long to wait for a server that is down or frozen (default: 900)",
    )
    add_server_arguments(parser)
    add = parser.add_argument_group("defaults for each request").add_argument
    add("--max-tokens", type=number, metavar="N", help="the most tokens in a reply")
    add("--temperature", type=float, metavar="T", help="0 always takes the most likely token")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text and speech")
    add("--use-audio-in-video", action="store_true", default=None, help="also use each video's audio track")
    add_flags(parser.add_argument_group("model"), ModelSettings)
    add_stage_arguments(parser)


def run(args: argparse.Namespace) -> int:
    total, unsent = 0, dict[str, None]()
    for row in read_rows(args.file):
        total += 1
        unsent |= dict.fromkeys(row.unsent)
    name_unsent(unsent)
    progress = answer(args, Source(lambda: read_rows(args.file), total, args.file.parent))
    print(progress.summary(args.output_dir / RESULTS))
    return 1 if progress.failed else 0


def name_unsent(fields: Iterable[str]) -> None:
    if names := list(dict.fromkeys(fields)):
        print(f"tutti: copied to the results, and not sent: {quoted(names, 400)}", file=sys.stderr)


def answer(args: argparse.Namespace, source: Source) -> "_Progress":
    """Fills --output-dir with a result for each row, on the server that the flags choose."""
    served, compute = read_flags(args, ModelSettings), read_flags(args, ComputeSettings)
    overrides = stage_overrides(args)
    names = (*served, *served.get("family_flags", ()), *compute)
    own_flags = [name for name in names if name not in (*_FOR_ANY_SERVER, *_WEIGHT_CACHE, "family_flags")]
    own_flags += [f"{role}_{name}" for role, given in overrides.items() for name in given]
    if args.url and (given := [name for name in own_flags if getattr(args, name) is not None]):
        raise SetupError(
            f"--{given[0].replace('_', '-')} is for a server that this command starts. Drop it, or --url."
        )

    voice = served["voice"][0] if served.get("voice") else None

    def own() -> Supervisor:
        # On our own server the first --voice is the default. It may be a path, so do not send it.
        nonlocal voice
        voice = None
        model = dataclasses.replace(ModelSettings(**served), image_model=NO_MODEL)
        return Supervisor(model, None, ComputeSettings(**compute), overrides)

    with (
        Results(args.output_dir, source.count) as results,
        gateway(args.url, lambda url: not own_flags and serves(url, served.get("model")), own) as url,
    ):
        progress = asyncio.run(_run(args, served, voice, url, results, source))
        results.sort()
    return progress


async def _run(
    args: argparse.Namespace, served: Json, voice: str | None, url: str, results: Results, source: Source
) -> "_Progress":
    async with httpx.AsyncClient(**client_options(url, args.api_key, args.ssl_ca_certs)) as client:
        wanted = ModelSettings(**served).names[0] if served.get("served_model_name") else served.get("model")
        try:
            async with asyncio.timeout(args.patience or None):
                model, has_speech = await _served(client, wanted)
        except TimeoutError:
            raise silent_server(args.patience) from None
        names = ("max_tokens", "temperature", "seed", "use_audio_in_video")
        defaults = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
        options = Options(defaults, has_speech and not served.get("text_only"), voice)
        done = results.resume(source.read(), lambda row: options.fingerprint(row, model, source.folder))
        with tqdm(
            total=source.count, initial=done, unit="row", mininterval=0.1 if sys.stderr.isatty() else 30
        ) as bar:
            progress = _Progress(bar, done)
            job = Job(client, results, options, source.folder, model, args.patience)
            await job.run(source.read(), args.concurrency, progress.add)
    return progress


async def _served(client: httpx.AsyncClient, wanted: str | None) -> tuple[str, bool]:
    """The model's name, and whether it can speak."""
    with reaching(client.base_url):
        listing = answer_of(await client.get("/v1/models"))
        health = await client.get("/health")
    try:
        models = {model["id"]: model for model in listing["data"]}
        # A model that is still loading has no task yet.
        chat = [name for name, model in models.items() if model.get("task") in ("chat", None)]
        name = wanted or next(iter(chat or models))
        has_vocoder = any(stage["role"] == "code2wav" for stage in health.json()["stages"])
        if name in models:
            return name, has_vocoder and "audio" in (models[name].get("outputs") or ["audio"])
    except (ValueError, KeyError, TypeError, StopIteration):
        raise SetupError(f"{client.base_url} is not Tutti. Check --url.") from None
    names = ", ".join(quoted(name, 200) for name in models)
    raise SetupError(f"The server has {names}, not {quoted(wanted, 200)}. Correct --model.")


class _Progress:
    def __init__(self, bar: "tqdm[Any]", earlier: int) -> None:
        self.failed = self._answered = 0
        self._bar, self._earlier, self._began = bar, earlier, time.monotonic()
        self._stages: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._hops: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def add(self, row: Row, outcome: Json | TuttiError) -> None:
        self._bar.update()
        place = place_of(row.number, row.line)
        if isinstance(outcome, TuttiError):
            self.failed += 1
            self._bar.set_postfix(failed=self.failed, refresh=False)
            self._bar.write(harmless(f"{place}: {outcome.message}"), sys.stderr)
            return
        self._answered += 1
        for warning in row.warnings:
            self._bar.write(harmless(f"{place}: warning: {warning}"), sys.stderr)
        for stage in outcome["stages"]:
            self._stages[stage["role"]].update(
                requests=1, tokens=stage["tokens"], time=stage["total_seconds"]
            )
        for hop in outcome["hops"]:
            self._hops[f"{hop['source']} -> {hop['target']}"].update(
                bytes=int(hop["bytes"]), time=hop["seconds"]
            )

    def summary(self, path: Path) -> str:
        elapsed = time.monotonic() - self._began
        stages = [("stage", "requests", "tokens", "time a request", "tokens/s")]
        stages += [
            (
                role,
                f"{x['requests']:,}",
                f"{x['tokens']:,}",
                f"{x['time'] / x['requests']:,.2f} s",
                f"{x['tokens'] / elapsed:,.1f}",
            )
            for role, x in self._stages.items()
        ]
        hops = [("hop", "bytes", "time")]
        hops += [(name, f"{x['bytes']:,}", f"{x['time']:,.3f} s") for name, x in self._hops.items()]
        earlier = f", {self._earlier:,} done earlier" if self._earlier else ""
        last = f"{self._answered:,} answered in {elapsed:,.1f} s, {self.failed:,} failed{earlier}. See {path}"
        return "\n\n".join([table(stages), table(hops), last] if self._answered else [last])
