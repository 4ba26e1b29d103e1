"""`tutti doctor`: what this machine can run, and whether a device computes correctly."""

import argparse

from tutti import plugins
from tutti.settings import ComputeSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare each operation, and tiny models in each stage, with the CPU (no download is needed)",
    )
    parser.add_argument(
        "--device", default="auto", help="the device to check, as `tutti stage` takes it (default: auto)"
    )
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=("auto", "float32", "float16", "bfloat16"),
        help="the dtype to check",
    )
    parser.add_argument("--enforce-eager", action="store_true", help="check without graphs")
    parser.add_argument(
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
