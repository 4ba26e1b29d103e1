"""The gateway's process: the HTTP and gRPC servers on one event loop, from start to stop."""

import asyncio
import contextlib
import functools
import logging
import socket
import ssl
from collections.abc import Generator

import uvicorn
from starlette.types import ASGIApp

from tutti import logs, rpc, tracing
from tutti.errors import SetupError
from tutti.settings import DEFAULT_GRPC_PORT, GatewaySettings, is_loopback
from tutti.shutdown import DRAINING
from tutti_gateway.allocator import tune_allocator
from tutti_gateway.api.grpc import SERVICE_NAME, GatewayService
from tutti_gateway.api.realtime.transport.routes import RealtimeRoutes
from tutti_gateway.api.realtime.transport.websocket import serve_realtime
from tutti_gateway.api.rest import speech_stream
from tutti_gateway.api.rest.app import build_app
from tutti_gateway.api.websockets import MAX_EVENT_BYTES, WebSocketRouter
from tutti_gateway.gateway import SHUTTING_DOWN, Gateway
from tutti_gateway.routing.models import Models
from tutti_gateway.security.auth import REALTIME_PATH
from tutti_gateway.security.connections import (
    IS_EXCESS,
    HttpConnection,
    SessionLimit,
    WebSocketConnection,
    close_idle,
    drop_stalled,
)
from tutti_gateway.security.listener import accept_connections, raise_file_limit, usable_files
from tutti_gateway.security.tls import load_tls

logger = logging.getLogger(__name__)

# After the drain, replies still open get an error at the first of these, and are cut off at the second.
_FINISH_SECONDS = 1
_STOP_SECONDS = 2
_HEALTH_SECONDS = 0.25
# Longer than clients and proxies keep an idle connection, so that none is closed just as it is used again.
_KEEP_ALIVE_SECONDS = 75
# With the default of megabytes, a client that reads at the pace of speech would seem to have stalled.
_UNSENT_IN_KERNEL_BYTES = 128 << 10


def run_gateway(settings: GatewaySettings) -> None:
    """Serves until Ctrl-C or SIGTERM."""
    logs.start("gateway", settings.log_format, not settings.disable_log_requests)
    with tracing.exporting("gateway"):
        rpc.run(_run(settings))


async def _run(settings: GatewaySettings) -> None:
    tune_allocator()
    gateway = Gateway(settings)
    gateway.shutdown.follow_signals()
    await serve(gateway)


async def serve(gateway: Gateway) -> None:
    """Runs until `gateway.shutdown` has begun, and its drain is over."""
    settings, stages = gateway.settings, gateway.stages
    _check_webrtc_flags(settings)
    http_tls, grpc_tls = load_tls(settings)
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(rpc.listen(settings.host, settings.port))
        # uvloop does this by itself. Under plain asyncio, a body would follow its headers 40 ms late.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has it.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_KERNEL_BYTES)
        grpc_server = rpc.Server(settings.host, _grpc_port(settings), [SERVICE_NAME], "--grpc-port", grpc_tls)
        GatewayService(gateway).attach(grpc_server.grpc)
        await stack.enter_async_context(stages.watching())
        http_server = _HttpServer(gateway, _build_apis(gateway, stack), listener, http_tls)
        await grpc_server.start()
        async with asyncio.TaskGroup() as group:
            reporter = group.create_task(_report_health(gateway.models, grpc_server))
            serving = group.create_task(http_server.serve(sockets=[]))
            _announce(settings, grpc_server.address)

            await gateway.shutdown.begun.wait()
            reporter.cancel()
            await grpc_server.set_serving(False)
            await gateway.shutdown.drain(settings.drain_seconds)
            http_server.should_exit = True
            stopping = group.create_task(grpc_server.stop(_STOP_SECONDS))
            await asyncio.wait([serving, stopping], timeout=_FINISH_SECONDS)
            for replica in stages.replicas:
                replica.fail_requests(SHUTTING_DOWN, DRAINING)


def _build_apis(gateway: Gateway, stack: contextlib.AsyncExitStack) -> ASGIApp:
    limit = SessionLimit()
    realtime = RealtimeRoutes(gateway, limit)
    stack.push_async_callback(realtime.aclose)
    handlers = {REALTIME_PATH: serve_realtime, speech_stream.PATH: speech_stream.serve_speech_stream}
    return WebSocketRouter(build_app(gateway, realtime.routes()), gateway, limit, handlers)


def _announce(settings: GatewaySettings, grpc_address: str) -> None:
    http_address = rpc.address(settings.host, settings.port)
    logger.info("listening on %s://%s, and for gRPC on %s", settings.scheme, http_address, grpc_address)
    if not settings.is_loopback and not settings.api_key:
        logger.warning("anyone who can reach %s may use this server. Set --api-key", http_address)


def _check_webrtc_flags(settings: GatewaySettings) -> None:
    servers = (server.rpartition(":")[0] for server in settings.webrtc_stun_server)
    if settings.is_loopback and not all(map(is_loopback, (*settings.webrtc_address, *servers))):
        raise SetupError(
            f"On {settings.host}, calls can come only from this machine. To use --webrtc-address or "
            "--webrtc-stun-server, set --host to an address that others can reach, and set --api-key."
        )


def _file_limit(settings: GatewaySettings) -> int:
    limit = raise_file_limit()
    if usable_files(limit) < settings.max_queued_requests:
        problem = "with %d open files, requests past about %d at once get 429. Raise `ulimit -Hn`"
        logger.warning(problem, limit, usable_files(limit))
    return limit


def _grpc_port(settings: GatewaySettings) -> int:
    if settings.grpc_port is not None:
        return settings.grpc_port
    try:
        return rpc.free_port(settings.host, DEFAULT_GRPC_PORT)
    except SetupError:
        return 0


async def _report_health(models: Models, server: rpc.Server) -> None:
    while True:
        await server.set_serving(not models.problem())
        await asyncio.sleep(_HEALTH_SECONDS)


class _HttpServer(uvicorn.Server):
    def __init__(
        self, gateway: Gateway, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        self._listener, self._tls, self._file_limit = listener, tls, _file_limit(gateway.settings)
        self._client_timeout = gateway.settings.client_timeout_seconds
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws=WebSocketConnection,
            ws_ping_timeout=self._client_timeout,
            ws_max_size=MAX_EVENT_BYTES,
            ws_per_message_deflate=False,  # Audio hardly compresses, and the stages need the cores.
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        super().__init__(config)

    async def main_loop(self) -> None:
        connections = self.server_state.connections
        make_room = functools.partial(close_idle, connections)
        work = (
            accept_connections(self._listener, self._file_limit, self._tls, self._connection, make_room),
            drop_stalled(connections, self._client_timeout),
        )
        with self._listener:
            async with asyncio.TaskGroup() as group:
                jobs = [group.create_task(x) for x in work]
                await super().main_loop()
                for job in jobs:
                    job.cancel()

    def _connection(self, is_excess: bool) -> HttpConnection:
        return HttpConnection(self.config, self.server_state, {IS_EXCESS: is_excess})

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leaves the signals to `run_gateway`, which has two servers to stop."""
        yield
