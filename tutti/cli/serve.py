"""`tutti serve`: the gateway and every stage, as supervised child processes."""

import argparse
import contextlib
import logging
import signal
import threading
from collections.abc import Sequence
from pathlib import Path

from tutti import catalogue, logs
from tutti.cli.server import add_stage_arguments, health, stage_overrides
from tutti.errors import SetupError, quoted
from tutti.flags import add_flags, read_flags
from tutti.settings import DEFAULT_MODEL, ComputeSettings, DoorSettings, ModelSettings
from tutti.stage_plan import each_model
from tutti.supervisor import Supervisor

logger = logging.getLogger(__name__)


class _Stop(BaseException):
    """Not KeyboardInterrupt: inside some imports, that makes Python exit by SIGINT even if it is caught."""


def _stop(*_: object) -> None:
    raise _Stop


def _announce(url: str) -> None:
    tasks = {model["task"] for model in health(url).get("models", ())}
    if tasks and tasks <= {"speech", "transcription"}:
        logger.info("ready at %s/v1. Its routes are described at %s/docs", url, url)
        return
    where = "" if url == DoorSettings().url else f" --url {url}"
    logger.info('ready at %s/v1. Try: tutti ask "Why is the sky blue?" --play%s', url, where)
    logger.info("or open %s in a browser", url)


def _check_no_model_among(names: Sequence[str]) -> None:
    """The flag takes every argument after it, so the default model would be served under MODEL's name."""
    for name in names[1:]:
        is_gguf_file = name.endswith(".gguf") and Path(name).is_file()
        if "/" in name or name in catalogue.presets() or Path(name).is_dir() or is_gguf_file:
            raise SetupError(
                f"--served-model-name took {quoted(name, 200)} as a name. Put MODEL before that flag."
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL ...] [options]"
    parser.description = f"{parser.description} Each flag is also a variable: --port is TUTTI_PORT."
    parser.add_argument(
        "named_model", nargs="?", metavar="MODEL", help=f"as --model (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("more_models", nargs="*", metavar="MODEL ...", help="more models to serve beside it")
    add_flags(parser.add_argument_group("model"), ModelSettings)
    add_flags(parser.add_argument_group("gateway"), DoorSettings)
    add_stage_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.named_model and args.model:
        raise SetupError("The model is named twice. Give MODEL or --model, not both.")
    served = read_flags(args, ModelSettings)
    models = [args.named_model, *args.more_models] if args.named_model else []
    if not models and "model" not in served:
        _check_no_model_among(args.served_model_name or ())
    door = DoorSettings(**read_flags(args, DoorSettings))
    logs.start("serve", door.log_format)
    supervisor = Supervisor(
        each_model(ModelSettings(**served), models),
        door,
        ComputeSettings(**read_flags(args, ComputeSettings)),
        stage_overrides(args),
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    with contextlib.suppress(_Stop), supervisor:
        terminated = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        _announce(supervisor.url)
        terminated.wait()
        supervisor.drain()
    logger.info("stopped")
    return 0
