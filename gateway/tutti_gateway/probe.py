"""The health check of the gateway's container: `python -m tutti_gateway.probe HOST:PORT`, the HTTP port.

It asks /health, since a gRPC client cannot be told to accept a certificate for another host name.
"""

import os
import sys

import httpx

_SECONDS = 5


def problem(address: str, has_tls: bool) -> str:
    """Why the gateway is not healthy, or ""."""
    url = f"{'https' if has_tls else 'http'}://{address}/health"
    try:
        # The certificate is not checked: the server is our own process, and is sent nothing secret.
        response = httpx.head(url, timeout=_SECONDS, verify=False, trust_env=False)
    except httpx.HTTPError as error:
        return f"{address} gave no answer ({error})."
    return "" if response.status_code == 200 else f"{address} runs, but does not serve."


if __name__ == "__main__":
    sys.exit(problem(sys.argv[1], bool(os.environ.get("TUTTI_SSL_CERTFILE", "").strip())) or 0)
