"""`tutti stage`: one stage alone."""

import argparse

from tutti import plugins
from tutti.flags import add_flags, read_flags
from tutti.lifeline import follow_supervisor
from tutti.settings import StageSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("role", choices=plugins.names("stages"), help="which stage")
    add_flags(parser.add_argument_group("settings (each also a TUTTI_<FLAG> variable)"), StageSettings)


def run(args: argparse.Namespace) -> int:
    follow_supervisor()
    settings = StageSettings(**read_flags(args, StageSettings))
    plugins.load("servers", "stage", "server")(args.role, settings)
    return 0
