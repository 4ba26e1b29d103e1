"""`tutti stage`: one stage alone."""

import argparse
import os

from tutti import plugins
from tutti.families import stage_names
from tutti.flags import add_flags, read_flags, variable
from tutti.lifeline import follow_supervisor
from tutti.settings import StageSettings
from tutti.stage_plan import vision_thinker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "role", choices=stage_names(), help="which stage; vision is a thinker for --vision-model"
    )
    add_flags(parser.add_argument_group("settings (each also a TUTTI_<FLAG> variable)"), StageSettings)


def run(args: argparse.Namespace) -> int:
    follow_supervisor()
    settings = StageSettings(**read_flags(args, StageSettings), layout=os.environ.get(variable("layout"), ""))
    role, settings = ("thinker", vision_thinker(settings)) if args.role == "vision" else (args.role, settings)
    plugins.load("servers", "stage", "server")(role, settings)
    return 0
