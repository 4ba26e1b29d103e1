"""`tutti ask`: one question, over REST."""

import argparse
import base64
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tutti.cli.question import read_question
from tutti.cli.server import add_server_arguments, gateway, serves
from tutti.cli.terminal import StatusLine, harmless
from tutti.cli.timings import timings_table
from tutti.errors import SetupError
from tutti.playback import Listener, SpeechFile, open_player
from tutti.rest import CHAT, Json, events
from tutti.settings import DEFAULT_MODEL, ModelSettings
from tutti.supervisor import Supervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "question",
        nargs="+",
        metavar="TEXT|FILE",
        help="words; text, sound, picture or video files; - for stdin",
    )
    add("--system", metavar="TEXT", help="the system prompt")
    add("--max-tokens", type=int, metavar="N", help="the most tokens in the reply")
    add("--temperature", type=float, metavar="T", help="0 always takes the most likely token")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text and speech")
    add("--use-audio-in-video", action="store_true", help="also use each video's audio track")
    add("--fps", type=float, metavar="N", help="frames to take from each second of video")
    add("--detail", choices=("low", "auto", "high"), help="how closely to look at pictures and video")
    add("--output", "-o", type=Path, metavar="FILE", help="write the speech; the extension gives the format")
    add("--play", action="store_true", help="play the speech as it arrives")
    add("--voice", help="the voice for --output and --play (default: the model's own)")
    add("--timings", action="store_true", help="show the time of each stage and transfer")
    add("--model", default=os.environ.get("TUTTI_MODEL"), help=f"(default: the server's, or {DEFAULT_MODEL})")
    add_server_arguments(parser)


def run(args: argparse.Namespace) -> int:
    body, served = _request_body(args), ModelSettings(model=args.model or DEFAULT_MODEL)
    with contextlib.ExitStack() as stack:
        listeners: list[Listener] = [SpeechFile(args.output)] if args.output else []
        if args.play:
            listeners.append(stack.enter_context(contextlib.closing(open_player())))
        with gateway(args.url, lambda url: serves(url, args.model), lambda: Supervisor(served)) as url:
            timings = _show(events(url, CHAT, body, args.api_key, args.ssl_ca_certs), listeners)
        if timings:
            print(f"\n{timings_table(timings)}", file=sys.stderr)
        for listener in listeners:
            listener.finish()
    return 0


def _request_body(args: argparse.Namespace) -> Json:
    speaks = args.output or args.play
    if args.voice and not speaks:
        raise SetupError("--voice has no effect without speech. Add --play or --output FILE.")
    system = [{"role": "system", "content": args.system}] if args.system is not None else []
    parts = read_question(args.question)
    for part in parts:
        if args.detail and part["type"] in ("image_url", "video_url"):
            part[part["type"]]["detail"] = args.detail
    return {
        "model": args.model,
        "messages": [*system, {"role": "user", "content": parts}],
        "modalities": ["text", "audio"] if speaks else ["text"],
        "audio": {"voice": args.voice, "format": "pcm16"} if speaks else None,
        "max_tokens": args.max_tokens,
        "temperature": args.temperature,
        "seed": args.seed,
        "mm_processor_kwargs": {"use_audio_in_video": args.use_audio_in_video or None, "fps": args.fps},
        "stream": True,
        "include_timings": args.timings,
        "include_progress": True,
    }


class _Lines:
    """Streams may share a terminal, so this ends one stream's line before it writes to another."""

    def __init__(self) -> None:
        self._open: TextIO | None = None

    def write(self, text: str, stream: TextIO) -> None:
        if text := harmless(text):
            if stream is not self._open:
                self.end()
            encoding = stream.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
            self._open = None if text.endswith("\n") else stream

    def end(self) -> None:
        if self._open:
            print(file=self._open, flush=True)
        self._open = None


def _show(chunks: Iterator[Json], listeners: list[Listener]) -> Json | None:
    """Prints the text, and any thinking on stderr, and passes the speech on. Returns any timings."""
    warnings, timings, lines, status = [], None, _Lines(), StatusLine()
    try:
        for chunk in chunks:
            if "loading" in chunk:
                status.loading(chunk["loading"])
                continue
            status.close()
            delta = chunk["choices"][0]["delta"]
            lines.write(delta.get("reasoning_content") or "", sys.stderr)
            lines.write(delta.get("content") or "", sys.stdout)
            if data := delta.get("audio", {}).get("data"):
                for listener in listeners:
                    listener.write(base64.b64decode(data))
            warnings += [warning["message"] for warning in chunk.get("warnings", ())]
            timings = chunk.get("timings", timings)
    finally:
        status.close()
        # Warnings wait for the end, so that none appears inside a sentence.
        lines.end()
        for warning in warnings:
            print(f"tutti ask: warning: {harmless(warning)}", file=sys.stderr)
    return timings
