"""Mutual TLS between the gateway and the stages. It imports little, so the health probe starts fast."""

import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from tutti.errors import SetupError, quoted
from tutti.settings import ProcessSettings

_FLAGS = _CERTFILE, _KEYFILE, _CA_CERTS = (
    "--stage-ssl-certfile",
    "--stage-ssl-keyfile",
    "--stage-ssl-ca-certs",
)
_HANDSHAKE_ROUNDS = 3


@dataclass(frozen=True)
class Identity:
    """One process's certificate and key, and the authority whose certificates it accepts."""

    certfile: str
    keyfile: str
    ca_certs: str

    def for_server(self) -> grpc.ServerCredentials:
        certificate, key, authority = self._read()
        return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)

    def for_channel(self) -> grpc.ChannelCredentials:
        certificate, key, authority = self._read()
        return grpc.ssl_channel_credentials(authority, key, certificate)

    def names(self) -> list[str]:
        """The hosts that the certificate is valid for."""
        names = self._self_handshake(None).get("subjectAltName", ())
        return [name.replace("*", "any") for kind, name in names if kind in ("DNS", "IP Address")]

    def check_for_both_ends(self, host: str) -> None:
        """Under `tutti serve` one certificate must work for both client and server, or nothing gets ready."""
        self._self_handshake(host)

    def _read(self) -> list[bytes]:
        return [Path(path).read_bytes() for path in (self.certfile, self.keyfile, self.ca_certs)]

    def _context(self, protocol: Any = ssl.PROTOCOL_TLS_SERVER) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        with _naming_flag(_CA_CERTS, self.ca_certs, "a certificate in PEM"):
            context.load_verify_locations(self.ca_certs)
        with _naming_flag(_CERTFILE, self.certfile, "a certificate in PEM"):
            ssl.SSLContext(protocol).load_verify_locations(self.certfile)
        with _naming_flag(_KEYFILE, self.keyfile, f"the key of {_CERTFILE}, in PEM and with no password"):
            context.load_cert_chain(self.certfile, self.keyfile, password="")
        return context

    def _self_handshake(self, host: str | None) -> dict[str, Any]:
        """The certificate, as its peer sees it after a handshake in memory."""
        to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
        client_context = self._context(ssl.PROTOCOL_TLS_CLIENT)
        client_context.check_hostname = bool(host)
        client_context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        client = client_context.wrap_bio(to_client, to_server, server_hostname=host)
        server_context = self._context()
        server_context.verify_mode = ssl.CERT_REQUIRED if host else ssl.CERT_NONE
        server = server_context.wrap_bio(to_server, to_client, server_side=True)
        try:
            for end in (client, server) * _HANDSHAKE_ROUNDS:
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            reason = str(getattr(error, "verify_message", error.reason)).rstrip(".")
            both_ends = f", be for servers and clients alike, and name {host}" if host else ""
            raise SetupError(
                f"{_CERTFILE} would be refused ({reason}). It must be signed by {_CA_CERTS}{both_ends}."
            ) from error
        return dict(client.getpeercert() or {})


def identity(settings: ProcessSettings) -> Identity | None:
    """None without mutual TLS. The files are checked here, since gRPC does not say which is at fault."""
    paths = (settings.stage_ssl_certfile, settings.stage_ssl_keyfile, settings.stage_ssl_ca_certs)
    if not any(paths):
        return None
    if missing := [flag for flag, path in zip(_FLAGS, paths, strict=True) if not path]:
        raise SetupError(f"Mutual TLS to the stages needs {' and '.join(missing)} too. Give all three.")
    own = Identity(*map(str, paths))
    own._context()
    return own


def refusal(details: str, has_tls: bool) -> str:
    """The TLS problem in gRPC's `details` of a failed connection. It ends the sentence "The talker ..."."""
    if "failed to connect" not in details:
        return ""
    if "Hostname Verification" in details or "not in peer certificate" in details:
        return "has a certificate that does not name the host by which it was asked for"
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return f"has a certificate that has expired, is not for a server, or is not signed by {_CA_CERTS}"
    if "WRONG_VERSION_NUMBER" in details:
        return "does not speak TLS, and needs the three --stage-ssl flags too"
    # A server does not say why it disconnects.
    if any(sign in details for sign in ("Socket closed", "handshake failed", "reset by peer", "Broken pipe")):
        if has_tls:
            return f"is down or hangs up, as it does on a certificate that its {_CA_CERTS} did not sign"
        return "is down or hangs up, as it does if it asks for mutual TLS (see the --stage-ssl flags)"
    return ""


@contextlib.contextmanager
def _naming_flag(flag: str, path: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        raise SetupError(f"{flag} must be {wanted}, and {quoted(path, 200)} is not.") from error
    except OSError as error:
        raise SetupError(f"{flag} {quoted(path, 200)} cannot be read: {error.strerror}.") from error
