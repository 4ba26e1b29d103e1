"""What the blocking and the asynchronous client have in common."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from tutti.errors import OverloadedError, UnavailableError, file_errors, from_rpc_error
from tutti.priority import BACKGROUND, PRIORITY_KEY
from tutti.settings import DEFAULT_GRPC_PORT, DEFAULT_HOST, is_loopback

DEFAULT_ADDRESS = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"
# Of a list of prompts, this many are open at once. A gateway admits at least as many.
CONCURRENCY = 32


@contextlib.contextmanager
def naming_prompt(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"In prompt {number} of the list, counted from 0.")
        raise


class Connection(ABC):
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        ca_certs: str | os.PathLike[str] | None = None,
        max_retries: int = 2,
    ) -> None:
        """`timeout` is for each try of a call. `ca_certs`, a private authority's PEM file, implies `tls`.

        If the server is overloaded, a call waits as long as the server asks, up to `max_retries` times.
        """
        self.address = address
        self._max_retries = max_retries
        metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._call_options: dict[str, Any] = {"metadata": metadata, "timeout": timeout}
        # For a reply that is returned whole, so that nobody hears it live.
        self._whole_options = self._call_options | {"metadata": (*metadata, (PRIORITY_KEY, BACKGROUND))}
        # A proxy cannot reach this machine's loopback.
        is_local = is_loopback(address.rpartition(":")[0])
        self._open(
            _credentials(ca_certs) if tls or ca_certs else None,
            [("grpc.enable_http_proxy", int(not is_local))],
        )

    @abstractmethod
    def _open(self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]) -> None: ...

    def _pause_after(self, error: OverloadedError, retries: int) -> float:
        """An overloaded server refuses before it sends any event, so a retry repeats no event."""
        if retries >= self._max_retries:
            raise error
        return error.retry_after

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = from_rpc_error(failure)  # type: ignore[arg-type]  # A blocking call's has the same methods.
            if isinstance(error, UnavailableError) and not error.code:
                raise UnavailableError(
                    f"No answer from {self.address} ({error.message}). Start `tutti serve` there, and give "
                    f"its gRPC port ({DEFAULT_GRPC_PORT} by default) and not its HTTP one. If it serves TLS, "
                    "give tls=True, or ca_certs for a private authority."
                ) from None
            raise error from None


def _credentials(ca_certs: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    with file_errors(f"Cannot read {ca_certs}", "Give ca_certs a PEM file."):
        return grpc.ssl_channel_credentials(Path(ca_certs).read_bytes() if ca_certs else None)
