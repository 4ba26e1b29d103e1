"""The health check of the gateway's container: `python -m tutti_gateway.probe HOST:PORT`, the HTTP port.

It asks /health, since a gRPC client cannot be told to accept a certificate that was made for another name.
"""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

_SECONDS = 5


def problem(address: str, has_tls: bool) -> str:
    """Why the gateway is not healthy, or ""."""
    connection = HTTPConnection(address, timeout=_SECONDS)
    if has_tls:
        # It is our own process, and it is sent nothing secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(address, timeout=_SECONDS, context=context)
    try:
        connection.request("HEAD", "/health")
        return "" if connection.getresponse().status == 200 else f"{address} runs, but does not serve."
    except (OSError, HTTPException) as error:
        return f"{address} gave no answer ({error})."
    finally:
        connection.close()


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1], bool(os.environ.get("TUTTI_SSL_CERTFILE", "").strip())) or 0)
