"""A child process's heartbeat and connection to the supervisor: a socket on its standard input."""

import asyncio
import contextlib
import os
import socket
import sys
import threading

SUPERVISED = "TUTTI_SUPERVISED"
BEAT_SECONDS = 1.0


def follow_supervisor() -> None:
    """Exits when the socket closes. The kernel closes it however the supervisor dies, SIGKILL included."""

    def wait() -> None:
        with contextlib.suppress(ConnectionResetError):  # The supervisor left some heartbeats unread.
            while os.read(sys.stdin.fileno(), 1):
                pass
        os._exit(0)

    if os.environ.get(SUPERVISED):
        threading.Thread(target=wait, name="lifeline", daemon=True).start()


async def beat() -> None:
    """Sends heartbeats, which show the supervisor that the event loop is running."""
    if os.environ.get(SUPERVISED):
        with socket.socket(fileno=os.dup(sys.stdin.fileno())) as connection:
            while True:
                with contextlib.suppress(OSError):
                    connection.send(b".", socket.MSG_DONTWAIT)
                await asyncio.sleep(BEAT_SECONDS)
