"""A Realtime session on a WebSocket."""

import asyncio

from starlette.websockets import WebSocket

from tutti_gateway.api.realtime.transport.sessions import OpenSession, open_session
from tutti_gateway.api.websockets import SERVICE_RESTART, accept, receive_message
from tutti_gateway.gateway import Gateway
from tutti_gateway.pipeline.call import Call


async def serve_realtime(gateway: Gateway, socket: WebSocket, call: Call) -> None:
    async with open_session(gateway, call.id, socket, {}) as opened:
        await accept(socket, call)
        async with asyncio.TaskGroup() as group:
            writer = group.create_task(opened.sender.deliver(socket.send_text))
            reader = group.create_task(_read(socket, opened))
            await opened.until_drained()
            reader.cancel()
            await opened.announce_shutdown()
            writer.cancel()
        await socket.close(SERVICE_RESTART)


async def _read(socket: WebSocket, opened: OpenSession) -> None:
    while True:
        await opened.handle(await receive_message(socket))
