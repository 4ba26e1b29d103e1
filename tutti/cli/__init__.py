"""The `tutti` command."""

import argparse
import os
import sys
from importlib import import_module
from typing import Any

from tutti import __version__, telemetry
from tutti.cli.terminal import harmless
from tutti.errors import TuttiError

# Each is a module of this package with `add_arguments` and `run`.
_COMMANDS = {
    "serve": ("run the gateway and every stage", "tutti serve Qwen/Qwen2.5-1.5B-Instruct --port 8000"),
    "stage": ("run one stage alone", "tutti stage thinker --device cuda:1 --port 50061"),
    "gateway": ("run the gateway alone", "tutti gateway --thinker 127.0.0.1:50061"),
    "ask": ("ask one question", 'tutti ask "Why is the sky blue?" --output answer.wav --timings'),
    "batch": ("answer a file of questions", "tutti batch questions.jsonl --output-dir answers"),
    "eval": ("score multiple-choice questions", "tutti eval questions.jsonl --output-dir scores"),
    "bench": ("run a load test against a server", "tutti bench --concurrency 8 --speech --json figures.json"),
    "image": (
        "generate an image",
        'tutti image "a cup of coffee on the table" --seed 42 --output coffee.png',
    ),
    "doctor": ("show what this machine can run, and check a device", "tutti doctor --check --device cuda:0"),
}

# Libraries read these when they are imported, so they are set before any is.
_ENVIRONMENT = {
    # Thread pools that busy-wait would starve the other stages on the same cores.
    "GOMP_SPINCOUNT": "10000",
    "KMP_BLOCKTIME": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
    # No process forks once it has used gRPC.
    "GRPC_ENABLE_FORK_SUPPORT": "0",
}


def set_environment() -> None:
    telemetry.opt_out()
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def main(argv: list[str] | None = None) -> int:
    set_environment()
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        name = getattr(args, "role", args.command)
        import_module("tutti.logs").start(name)  # Only now, since it imports gRPC.
        try:
            return int(args.run(args))
        except TuttiError as error:
            print(f"tutti {name}: error: {harmless(error.message)}", file=sys.stderr)
            return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python would fail again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


class _StoreLast(argparse.Action):
    """As argparse's default action, but warns when a repeated flag replaces another value."""

    def __call__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if flag and vars(args).setdefault("_first_values", {}).setdefault(self.dest, value) != value:
            # The values are not shown, since one may be a key.
            remedy = " Give several at once, with commas between." if isinstance(value, tuple) else ""
            warning = f"{flag} is given more than once, and only the last counts.{remedy}"
            print(f"{parser.prog}: warning: {warning}", file=sys.stderr)
        setattr(args, self.dest, value)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser(argv[0] if argv and argv[0] in _COMMANDS else None)
    args, unknown = parser.parse_known_args(argv)
    vars(args).pop("_first_values", None)  # It is `_StoreLast`'s own.
    if unknown:
        message = f"unrecognized arguments: {' '.join(unknown)}"
        if args.command in ("serve", "stage", "batch", "eval"):
            message = import_module("tutti.families").installed().with_errors(message)
        parser.error(message)
    return args


def _parser(only: str | None = None) -> argparse.ArgumentParser:
    """With `only`, other commands are not imported, so `tutti gateway` loads no model family."""
    parser = argparse.ArgumentParser(prog="tutti", description="A server for omni models.")
    parser.add_argument("--version", action="version", version=f"tutti {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, example) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary.capitalize()}.",
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if only in (None, name):
            command.register("action", None, _StoreLast)
            module = import_module(f"tutti.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser
