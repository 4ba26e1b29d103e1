"""A container's health check: `python -m tutti.probe HOST:PORT [SERVICE]`. It imports little."""

import argparse
import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tutti import stage_tls
from tutti.errors import SetupError
from tutti.flags import variable
from tutti.settings import ProcessSettings, is_loopback

_SECONDS = 3
_STAGE_FILES = ("stage_ssl_certfile", "stage_ssl_keyfile", "stage_ssl_ca_certs")


def problem(address: str, service: str = "", *identities: stage_tls.Identity) -> str:
    """Why the server is not healthy, or "".

    A gateway has the mutual TLS settings too, but its own port does not use them. So this tries each
    identity, and then no TLS.
    """
    failures = []
    for own in (*identities, None):
        try:
            return "" if _serves(address, service, own) else f"{address} runs, but does not serve."
        except grpc.RpcError as error:
            refusal = stage_tls.refusal(error.details() or "", has_tls=bool(own))
            failures.append(f"{address} {refusal or f'gave no answer ({error.code().name})'}.")
    return failures[0]


def _serves(address: str, service: str, identity: stage_tls.Identity | None) -> bool:
    options: list[tuple[str, object]] = [("grpc.enable_http_proxy", 0)]
    if identity and is_loopback(address.rpartition(":")[0]):
        # A container probes itself, but its certificate has only the name that others use.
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
    for name in (*_STAGE_FILES, "ssl_certfile", "ssl_keyfile"):
        flag, text = "--" + name.replace("_", "-"), f"as the server has it (default: {variable(name)})"
        parser.add_argument(flag, metavar="FILE", default=os.environ.get(variable(name)), help=text)
    args = parser.parse_args()
    try:
        mutual = stage_tls.identity(ProcessSettings(**{name: getattr(args, name) for name in _STAGE_FILES}))
        identities = [mutual] if mutual else []
        if own := args.ssl_certfile:  # Trusting the gateway's own certificate is enough.
            identities.insert(0, stage_tls.Identity(own, args.ssl_keyfile or own, own))
        return problem(args.address, args.service, *identities)
    except SetupError as error:
        return error.message


if __name__ == "__main__":
    sys.exit(main() or 0)
