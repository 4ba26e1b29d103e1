"""How a streaming call of grpc.aio really ended."""

import asyncio
import functools
from typing import Any

import grpc

SYNTHETIC_STATUS = "Internal error from Core"
_STATUS_SECONDS, _STATUS_POLL_SECONDS = 1, 0.005


class ServerStatus:
    """The status that the server itself sent.

    When a write races the end of a stream, grpc.aio invents a status, which may arrive before the real one
    or overwrite it (https://github.com/grpc/grpc/issues/36066). A done callback sees only the first.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._first: list[grpc.aio.AioRpcError] = []
        stream.add_done_callback(functools.partial(_record_status, self._first))

    async def get(self) -> grpc.aio.AioRpcError:
        status = next(iter(self._first), None) or await _status_of(self._stream)
        for _ in range(round(_STATUS_SECONDS / _STATUS_POLL_SECONDS)):
            if status.details() != SYNTHETIC_STATUS:
                break
            await asyncio.sleep(_STATUS_POLL_SECONDS)
            status = await _status_of(self._stream)
        return status


def _record_status(kept: list[grpc.aio.AioRpcError], stream: Any) -> None:
    # A task would run too late. The getters of a finished call never suspend, so one step runs them all.
    try:
        _status_of(stream).send(None)
    except StopIteration as result:
        kept.append(result.value)


async def _status_of(stream: Any) -> grpc.aio.AioRpcError:
    code, metadata = await stream.code(), await stream.trailing_metadata()
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), metadata, await stream.details())
