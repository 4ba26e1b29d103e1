"""A container's health check: `python -m tutti.probe HOST:PORT [SERVICE]`. It imports only gRPC."""

import argparse
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tutti import stage_tls
from tutti.errors import SetupError
from tutti.flags import add_flags, read_flags
from tutti.settings import ProcessSettings

_SECONDS = 3
_THIS_MACHINE = ("127.0.0.1", "localhost", "[::1]")


def problem(address: str, service: str = "", identity: stage_tls.Identity | None = None) -> str:
    """Why the server is not healthy, or "".

    A gateway has an identity too, but its own port does not ask for one. So each way is tried.
    """
    failures = []
    for own in dict.fromkeys([identity, None]):
        try:
            return "" if _serves(address, service, own) else f"{address} runs, but does not serve."
        except grpc.RpcError as error:
            refusal = stage_tls.refusal(error.details() or "", has_tls=bool(own))
            failures.append(f"{address} {refusal or f'gave no answer ({error.code().name})'}.")
    return failures[0]


def _serves(address: str, service: str, identity: stage_tls.Identity | None) -> bool:
    options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0)]
    if identity and address.rpartition(":")[0] in _THIS_MACHINE:
        # A container probes itself, and its certificate names it as others know it.
        options += [("grpc.default_authority", name) for name in identity.names()[:1]]
    with (
        grpc.secure_channel(address, identity.for_channel(), options)
        if identity
        else grpc.insecure_channel(address, options)
    ) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=_SECONDS)
    return bool(answer.status == answer.SERVING)


def main() -> str:
    parser = argparse.ArgumentParser(prog="python -m tutti.probe", description="Exits with 0 if healthy.")
    parser.add_argument("address", metavar="HOST:PORT", help="a stage's port, or the gateway's gRPC port")
    parser.add_argument("service", nargs="?", default="", help="'liveness' asks only whether it answers")
    add_flags(parser.add_argument_group("a stage's settings, of which TLS counts here"), ProcessSettings)
    args = parser.parse_args()
    try:
        identity = stage_tls.identity(ProcessSettings(**read_flags(args, ProcessSettings)))
        return problem(args.address, args.service, identity)
    except SetupError as error:
        return error.message


if __name__ == "__main__":
    sys.exit(main() or 0)
