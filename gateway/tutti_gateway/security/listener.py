"""Accepts HTTP connections within the process's limit on open files.

Past that limit, the event loop's own listener closes new connections unanswered, /health's among them.
Here the last quarter of the files serves only to answer /health and to refuse requests with 429. When those
are in use too, new connections wait in the kernel's queue.
"""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections.abc import Callable

# Far more than the queues and the Realtime sessions need, unless they are made longer.
_WANTED_FILES = 1 << 16
# For requests that are running: media URLs, temporary files and connections to stages.
_RESERVED_SHARE = 1 / 16
_EXCESS_SHARE = 1 / 4
_BACKLOG = 4096
_RETRY_SECONDS = 0.02
_EXCESS_HANDSHAKE_SECONDS = 5


def raise_file_limit() -> int:
    """Raises the soft limit as far as is allowed and useful, and returns it."""
    if sys.platform == "win32":
        return _WANTED_FILES
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_FILES
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, max(soft, _WANTED_FILES))
    while wanted > soft:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it states.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
        wanted //= 2
    return soft


def usable_files(limit: int) -> int:
    return round(limit * (1 - _EXCESS_SHARE))


async def accept_connections(
    listener: socket.socket,
    file_limit: int,
    tls: ssl.SSLContext | None,
    make_protocol: Callable[[bool], asyncio.Protocol],
    make_room: Callable[[], None],
) -> None:
    """Runs until it is cancelled. `make_protocol` is told whether its connection is past the limit."""
    loop = asyncio.get_running_loop()

    async def connect(client: socket.socket, is_excess: bool) -> None:
        seconds = _EXCESS_HANDSHAKE_SECONDS if tls and is_excess else None
        with contextlib.suppress(OSError):  # The client has left, or has failed the TLS handshake.
            await loop.connect_accepted_socket(
                lambda: make_protocol(is_excess), client, ssl=tls, ssl_handshake_timeout=seconds
            )

    made_room_at = 0.0
    listener.setblocking(False)
    listener.listen(_BACKLOG)
    async with asyncio.TaskGroup() as group:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:
                make_room()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            # A new file gets the lowest free number, so all below it are in use, by whatever it may be.
            is_excess = client.fileno() >= usable_files(file_limit)
            group.create_task(connect(client, is_excess))
            if is_excess:
                if loop.time() > made_room_at + _RETRY_SECONDS:
                    make_room()
                    made_room_at = loop.time()
                while not _has_free_file(listener, round(file_limit * (1 - _RESERVED_SHARE))):
                    await asyncio.sleep(_RETRY_SECONDS)
                    make_room()


def _has_free_file(listener: socket.socket, below: int) -> bool:
    with contextlib.suppress(OSError), listener.dup() as probe:
        return probe.fileno() < below
    return False
