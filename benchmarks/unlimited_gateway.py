"""The baseline of `benchmarks.listeners`: a gateway that holds no sound back, and gives no call priority."""

import argparse

from tutti import logs, rpc
from tutti.settings import GatewaySettings
from tutti_gateway.allocator import tune_allocator
from tutti_gateway.gateway import Gateway
from tutti_gateway.server import serve

ROLES = ("thinker", "talker", "code2wav")


class UnlimitedGateway(Gateway):
    def chat(self, start, call):
        call.is_streamed, call.priority = False, ""
        return super().chat(start, call)


async def run(settings):
    tune_allocator()
    gateway = UnlimitedGateway(settings)
    gateway.shutdown.follow_signals()
    await serve(gateway)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["gateway"])
    for flag in ("port", "grpc-port"):
        parser.add_argument(f"--{flag}", type=int, required=True)
    for role in ROLES:
        parser.add_argument(f"--{role}", required=True)
    args = parser.parse_args()
    stages = {role: (getattr(args, role),) for role in ROLES}
    settings = GatewaySettings(port=args.port, grpc_port=args.grpc_port, **stages)
    logs.start("gateway", settings.log_format, True)
    rpc.run(run(settings))


if __name__ == "__main__":
    main()
