"""`tutti doctor`: what this machine can run, how a model divides a card, and whether a device is correct."""

import argparse
import re
import sys

from tutti import families, plugins
from tutti.cli.server import add_stage_arguments, stage_overrides
from tutti.errors import SetupError
from tutti.flags import add_flags, add_option, explained, read_flags
from tutti.settings import ComputeSettings, ModelSettings, declared_flags
from tutti.stage_plan import each_model, place_stages

_FOR_A_REPORT = ("device", "dtype", "enforce_eager")


def _card_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(?:([gm])i?b?)?", text.lower())
    if (
        not match
        or not 1 << 20 <= (size := float(match[1]) * (1 << (20 if match[2] == "m" else 30))) < 1 << 40
    ):
        raise ValueError("must be the card's memory in GiB, as 24, or in MiB, as 23028MiB")
    return int(size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [MODEL ...] [options]"
    add = parser.add_argument
    add("more_models", nargs="*", metavar="MODEL", help="print the memory plan of `tutti serve MODEL ...`")
    add_option(
        parser,
        "card-memory",
        type=explained(_card_bytes),
        metavar="GIB",
        help="plan for cards of this size, in place of this machine's. --device says their kind",
    )
    add(
        "--check",
        action="store_true",
        help="compare each operation, and tiny models in each stage, with the CPU (no download is needed). "
        "It takes --device, --dtype and --enforce-eager",
    )
    add(
        "--only",
        default="",
        metavar="TEXT",
        help="run the checks whose names contain this, as conv1d or talker",
    )
    add_flags(parser.add_argument_group("model, as for `tutti serve`"), ModelSettings)
    add_stage_arguments(parser)
    parser.add_argument_group("for a plan or a check", conflict_handler="resolve").add_argument(
        "--dtype", choices=("auto", "float32", "float16", "bfloat16"), help="the dtype (default: auto)"
    )


def run(args: argparse.Namespace) -> int:
    is_healthy = _plan(args) if args.more_models or args.model or args.card_memory else _report(args)
    return 0 if is_healthy else 1


def _plan(args: argparse.Namespace) -> bool:
    if args.check or args.only:
        raise SetupError("--check runs its own tiny models. Leave out either it, or MODEL and --card-memory.")
    if args.more_models and args.model:
        raise SetupError("The model is named twice. Give MODEL or --model, not both.")
    served = each_model(ModelSettings(**read_flags(args, ModelSettings)), args.more_models)
    placed = place_stages(served, ComputeSettings(**read_flags(args, ComputeSettings)), stage_overrides(args))
    return bool(plugins.load("servers", "memory_plan", "command")(list(placed.values()), args.card_memory))


def _warn_of_unused_flags(args: argparse.Namespace) -> None:
    prefixes = ("", *(f"{role}_" for role in families.stage_names()))
    names = [flag.name for flag in (*declared_flags(ModelSettings), *families.installed().flags())]
    names += [prefix + flag.name for prefix in prefixes for flag in declared_flags(ComputeSettings)]
    unused = (name for name in names if name not in _FOR_A_REPORT and getattr(args, name) is not None)
    if flags := ", ".join(f"--{name.replace('_', '-')}" for name in unused):
        print(f"tutti doctor: warning: only a memory plan takes {flags}. Give a MODEL too.", file=sys.stderr)


def _report(args: argparse.Namespace) -> bool:
    _warn_of_unused_flags(args)
    settings = ComputeSettings(
        device=args.device or "auto", dtype=args.dtype or "auto", enforce_eager=bool(args.enforce_eager)
    )
    # These flags apply only to a check, so they imply --check.
    check = args.check or bool(args.only) or settings.enforce_eager or settings.dtype != "auto"
    return bool(plugins.load("servers", "doctor", "command")(settings, check, args.only))
