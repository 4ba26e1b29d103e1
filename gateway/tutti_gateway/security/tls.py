"""The gateway's TLS certificate, for HTTP and gRPC."""

import ssl
from pathlib import Path

import grpc

from tutti.errors import SetupError
from tutti.settings import DoorSettings


def load_tls(settings: DoorSettings) -> tuple[ssl.SSLContext, grpc.ServerCredentials] | tuple[None, None]:
    certfile, keyfile = settings.ssl_certfile, settings.ssl_keyfile or settings.ssl_certfile
    if not keyfile:
        return None, None
    if not certfile:
        raise SetupError("--ssl-keyfile has no effect without a certificate. Give --ssl-certfile too.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        pair = Path(keyfile).read_bytes(), Path(certfile).read_bytes()
        # With no password at all, OpenSSL would ask the terminal for one.
        context.load_cert_chain(certfile, keyfile, password="")
    except ssl.SSLError as error:
        raise SetupError(
            f"Cannot serve TLS with {certfile} and {keyfile} ({error.reason or 'unreadable'}). Give a PEM "
            "certificate as --ssl-certfile, and its own key, without a password, as --ssl-keyfile."
        ) from None
    except OSError as error:
        raise SetupError(
            f"Cannot read {error.filename}: {error.strerror}. Correct --ssl-certfile or --ssl-keyfile."
        ) from None
    return context, grpc.ssl_server_credentials([pair])
