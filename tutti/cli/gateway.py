"""`tutti gateway`: the gateway alone."""

import argparse

from tutti import plugins
from tutti.flags import add_flags, read_flags
from tutti.lifeline import follow_supervisor
from tutti.settings import GatewaySettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser.add_argument_group("settings (each also a TUTTI_<FLAG> variable)"), GatewaySettings)


def run(args: argparse.Namespace) -> int:
    follow_supervisor()
    settings = GatewaySettings(**read_flags(args, GatewaySettings))
    plugins.load("servers", "gateway", "server")(settings)
    return 0
