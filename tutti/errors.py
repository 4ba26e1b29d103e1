"""The errors that reach a user, and how they cross gRPC."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import grpc

_PARAM_KEY = "tutti-param"
_CODE_KEY = "tutti-code"
# In seconds, over HTTP and gRPC alike.
RETRY_AFTER = "retry-after"
# gRPC drops a status whose metadata passes 8 kB, and escaping can make a character 12 bytes.
_MAX_DETAILS = 600
_LONGEST_RETRY_SECONDS = 120


class TuttiError(Exception):
    """A failure whose message names the cause and the remedy."""

    grpc_status: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL
    http_status: ClassVar[int] = 500
    cause: ClassVar[str] = "internal"

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, stage: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        # In the gateway: the role of the stage that failed.
        self.stage = stage

    def details(self) -> str:
        return self.message[:_MAX_DETAILS]

    def metadata(self) -> tuple[tuple[str, str], ...]:
        pairs = ((_PARAM_KEY, self.param), (_CODE_KEY, self.code))
        return tuple((key, value.encode("unicode_escape")[:200].decode()) for key, value in pairs if value)


class SetupError(TuttiError):
    """A process cannot start with the settings that it was given."""


class InvalidRequestError(TuttiError):
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT
    http_status = 400
    cause = "invalid_request"


class UnauthenticatedError(TuttiError):
    grpc_status = grpc.StatusCode.UNAUTHENTICATED
    http_status = 401
    cause = "unauthenticated"


class NotFoundError(TuttiError):
    grpc_status = grpc.StatusCode.NOT_FOUND
    http_status = 404
    cause = "not_found"


class TooLargeError(TuttiError):
    grpc_status = grpc.StatusCode.OUT_OF_RANGE
    http_status = 413
    cause = "too_large"


class UnavailableError(TuttiError):
    grpc_status = grpc.StatusCode.UNAVAILABLE
    http_status = 503
    cause = "unavailable"


class DeadlineError(TuttiError):
    grpc_status = grpc.StatusCode.DEADLINE_EXCEEDED
    http_status = 504
    cause = "deadline"


class OverloadedError(UnavailableError):
    """Nothing was done, so the request may be sent again after `retry_after` seconds."""

    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED
    http_status = 429
    cause = "overloaded"

    def __init__(self, message: str, *, retry_after: float, code: str | None = None) -> None:
        super().__init__(message, code=code or "overloaded")
        self.retry_after = retry_after

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (*super().metadata(), (RETRY_AFTER, f"{self.retry_after:g}"))


class StalledError(DeadlineError):
    """The client kept the server waiting."""

    http_status = 408

    def __init__(self, problem: str, seconds: float) -> None:
        remedy = "Keep it going, or raise --client-timeout-seconds."
        super().__init__(f"The client {problem} for {seconds:g} s. {remedy}", code="client_timeout")


_BY_STATUS = {
    kind.grpc_status: kind
    for kind in (
        InvalidRequestError,
        UnauthenticatedError,
        NotFoundError,
        TooLargeError,
        UnavailableError,
        DeadlineError,
    )
}
_CAUSE_OF_CODE = {"context_length_exceeded": "context_length", "out_of_memory": "out_of_memory"}

CAUSES = (*(x.cause for x in (*_BY_STATUS.values(), OverloadedError, TuttiError)), *_CAUSE_OF_CODE.values())
OUTCOMES = ("ok", "refused", "error", "cancelled")


def outcome_of(error: BaseException | None) -> str:
    """One of OUTCOMES, for a request that ended with `error`."""
    if not isinstance(error, Exception):
        return "ok" if error is None else "cancelled"
    return "refused" if isinstance(error, TuttiError) and error.http_status < 500 else "error"


def cause_of(error: BaseException | None) -> str | None:
    """One of CAUSES, or None if the request succeeded or was cancelled."""
    if not isinstance(error, Exception):
        return None
    known = explained(error)
    return _CAUSE_OF_CODE.get(known.code or "", known.cause)


def explained(error: Exception) -> TuttiError:
    """Turns any exception into the error that the caller sees."""
    if isinstance(error, TuttiError):
        return error
    # torch's allocator for the host raises a plain RuntimeError.
    if isinstance(error, MemoryError) or any(x in str(error) for x in ("out of memory", "allocate memory")):
        return TuttiError("There is not enough memory. Ask for less, or try later.", code="out_of_memory")
    return TuttiError(f"Internal error ({type(error).__name__}); see the log.")


@contextlib.contextmanager
def file_errors(problem: str, remedy: str = "", kind: type[TuttiError] = SetupError) -> Iterator[None]:
    """Turns an OSError into an error for the user, with the system's reason after `problem`."""
    try:
        yield
    except OSError as error:
        raise kind(f"{problem}: {error.strerror}. {remedy}".rstrip()) from None


def from_rpc_error(error: grpc.aio.AioRpcError) -> TuttiError:
    """The error that the other side of a failed call raised."""
    metadata = {key: str(value) for key, value in error.trailing_metadata() or ()}
    kind = _BY_STATUS.get(error.code(), TuttiError)
    message = error.details() or error.code().name
    if error.code() == OverloadedError.grpc_status and RETRY_AFTER in metadata:
        return OverloadedError(message, retry_after=retry_seconds(metadata[RETRY_AFTER]))
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
        return TooLargeError(
            "A message passes gRPC's limit of 4 MiB, which holds for all of a request but its media. "
            "Send less text.",
            code="request_too_large",
        )
    return kind(message, param=metadata.get(_PARAM_KEY), code=metadata.get(_CODE_KEY))


def retry_seconds(retry_after: str) -> int:
    """A Retry-After header in seconds. From a proxy it may be a date, empty, or far too long."""
    is_number = retry_after.isdecimal() and len(retry_after) < 10
    return min(max(int(retry_after), 1), _LONGEST_RETRY_SECONDS) if is_number else 1


def quoted(text: object, limit: int = 60) -> str:
    """A user's value for a message or a log: shortened, and with control characters escaped."""
    shown = repr(text)
    return shown if len(shown) <= limit else f"{shown[:limit]}…"
