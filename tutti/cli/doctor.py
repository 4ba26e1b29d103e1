"""`tutti doctor`: what this machine can run, and whether a device computes correctly."""

import argparse

from tutti import plugins
from tutti.settings import ComputeSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--check",
        action="store_true",
        help="compare each operation, and tiny models in each stage, with the CPU (no download is needed)",
    )
    add("--device", default="auto", help="the device to check, as `tutti stage` takes it (default: auto)")
    add(
        "--dtype",
        default="auto",
        choices=("auto", "float32", "float16", "bfloat16"),
        help="the dtype to check",
    )
    add("--enforce-eager", action="store_true", help="check without graphs")
    add(
        "--only",
        default="",
        metavar="TEXT",
        help="run the checks whose names contain this, as conv1d or talker",
    )


def run(args: argparse.Namespace) -> int:
    settings = ComputeSettings(device=args.device, dtype=args.dtype, enforce_eager=args.enforce_eager)
    # Every flag except --device applies only to a check, so it implies --check.
    check = args.check or bool(args.only) or args.enforce_eager or args.dtype != "auto"
    is_healthy = plugins.load("servers", "doctor", "command")(settings, check, args.only)
    return 0 if is_healthy else 1
