"""The process around a stage: its gRPC server, its health, start-up and shutdown."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import grpc
import psutil

from tutti import __version__, catalogue, logs, plugins, rpc, stage_tls
from tutti.errors import SetupError, UnavailableError
from tutti.metrics import Reading
from tutti.settings import StageSettings
from tutti.shutdown import DRAINING, Shutdown
from tutti.v1 import stage_pb2_grpc
from tutti.v1.stage_pb2 import DescribeRequest, DescribeResponse, StageInfo, StageLoad
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.metrics import Monitor
from tutti_runtime.stage.watchdog import HangLimits, watch

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2


class Stage(stage_pb2_grpc.StageServiceServicer, ABC):
    """One role's servicer. The host builds it, attaches it, and calls `load` off the event loop."""

    role: ClassVar[str]
    service_name: ClassVar[str]
    default_port: ClassVar[int]
    # The share of the machine's cores that this role takes unless `--threads` is given.
    core_share: ClassVar[float]
    # What `--dtype auto` means for this role. "auto" leaves the choice to the device.
    auto_dtype: ClassVar[str] = "auto"
    hang_limits: ClassVar[HangLimits] = HangLimits()

    def __init__(self, settings: StageSettings) -> None:
        self.settings = settings
        self._info: StageInfo | None = None
        self._memory_use: Callable[[], tuple[int, int]] = _host_memory_use
        self.shutdown = Shutdown()
        self.monitor = Monitor(self.role, self._readings, self._is_serving)

    @abstractmethod
    def attach(self, server: grpc.aio.Server) -> None:
        """Adds this role's service to the server."""

    @abstractmethod
    def load(self, family: Any, model: catalogue.Model, backend: "Backend") -> StageInfo:
        """Builds the `family` class and warms it up. Returns the fields that only this role knows."""

    @abstractmethod
    def current_load(self) -> StageLoad:
        """What the step loop is doing. The host adds the streams, the memory and the meter's counts."""

    def prepare(self) -> None:
        model = catalogue.resolve(self.settings.model)
        self.prepare_model(self.settings.model, catalogue.for_stage(self.role, model, self.settings))

    def prepare_model(self, title: str, model: catalogue.Model) -> None:
        # Imported only now: a stage that loads on first use should not pay for torch until then.
        from tutti_runtime.backends import select_backend

        if self.role not in catalogue.roles(model, self.settings):
            raise SetupError(f"The model {title} has no {self.role} stage. Leave it out.")
        name = model.families()[self.role]
        family = plugins.load(f"families.{self.role}", name, f"{self.role} family")
        asked = self.settings
        # A user who names a dtype or an engine expects exactly that, so no automatic int8.
        all_auto = (asked.quantization, asked.dtype, asked.engine) == ("auto", "auto", "native")
        compute = replace(asked, dtype=self.auto_dtype) if asked.dtype == "auto" else asked
        backend = select_backend(compute, self.core_share, (self.role, name), all_auto and model.suits_int8)
        info = StageInfo(
            role=self.role,
            model=title,
            family=name,
            device=str(backend.device),
            dtype=backend.precision,
            version=__version__,
            tts_model=model.checkpoint if model.is_tts else "",
        )
        info.MergeFrom(self.load(family, model, backend))
        backend.release_spare_memory()
        for flag in _unused_flags(self.settings, info, has_cache=bool(self.current_load().blocks_total)):
            logger.warning("%s has no effect on the %s of the family %s", flag, self.role, name)
        self._memory_use = backend.memory_use
        self._info = info

    @property
    def info(self) -> StageInfo:
        if self._info is None:
            raise UnavailableError(f"The {self.role} is still loading its model. Try again shortly.")
        return self._info

    @contextlib.asynccontextmanager
    async def call(self, context: rpc.Context) -> AsyncIterator[None]:
        """Wraps each streaming call: refuses it while loading or draining, counts it, and reports its end."""
        call_id = rpc.request_id(rpc.metadata_value(context, rpc.REQUEST_ID_KEY))
        async with rpc.reporting_errors(context, call_id):
            _ = self.info
            if self.shutdown.begun.is_set():
                raise UnavailableError(f"The {self.role} is shutting down. Ask another.", code=DRAINING)
            with self.shutdown.holding(), self.monitor.call(call_id, context):
                yield

    async def Describe(self, request: DescribeRequest, context: rpc.Context) -> DescribeResponse:
        async with rpc.reporting_errors(context):
            return self.describe()

    def describe(self) -> DescribeResponse:
        response = DescribeResponse(info=self.info, load=meter.read(), draining=self.shutdown.begun.is_set())
        load = response.load
        load.memory_used_bytes, load.memory_total_bytes = self._memory_use()
        load.MergeFrom(self.current_load())
        load.streams = self.shutdown.open_calls
        return response

    def _is_serving(self) -> bool:
        return self._info is not None and not self.shutdown.begun.is_set()

    def _readings(self) -> list[Reading]:
        return [Reading({"stage": self.role}, self._info, self.describe().load)] if self._info else []


def _host_memory_use() -> tuple[int, int]:
    """For a stage that has no back end yet."""
    return psutil.Process().memory_info().rss, psutil.virtual_memory().total


def _unused_flags(settings: StageSettings, info: StageInfo, has_cache: bool) -> list[str]:
    """`tutti serve` gives each flag to every stage, so one that does not apply is no error."""
    asked_device = settings.device.removeprefix("torch:").partition(":")[0]
    unused = {
        "--device": asked_device not in ("auto", "cpu") and info.device == "cpu",
        "--dtype": settings.dtype not in ("auto", info.dtype) and info.dtype != "int8",
        "--quantization": settings.quantization == "int8" and info.dtype == "float32",
        "--max-num-seqs": settings.max_num_seqs not in (None, info.max_num_seqs),
        "--max-model-len": settings.max_model_len and not has_cache,
        "--max-num-batched-tokens": settings.max_num_batched_tokens and not has_cache,
        "--kv-cache-memory-bytes": settings.kv_cache_memory_bytes and not has_cache,
    }
    return [flag for flag, is_unused in unused.items() if is_unused]


def run_stage(role: str, settings: StageSettings) -> None:
    """Serves one stage until Ctrl-C or SIGTERM."""
    host(plugins.load("stages", role, "stage")(settings))


def host(stage: Stage) -> NoReturn:
    logs.start(stage.role, stage.settings.log_format, not stage.settings.disable_log_requests)
    rpc.run(_serve(stage))
    # The interpreter's own exit would abort a worker thread that is still inside torch.
    logging.shutdown()
    os._exit(0)


async def _serve(stage: Stage) -> None:
    started = time.monotonic()
    services = [stage.service_name, "tutti.v1.StageService"]
    tls, port = stage_tls.identity(stage.settings), stage.settings.port or stage.default_port
    server = rpc.Server(stage.settings.host, port, services, credentials=tls.for_server() if tls else None)
    stage.attach(server.grpc)
    stage_pb2_grpc.add_StageServiceServicer_to_server(stage, server.grpc)
    if stage.settings.metrics_port:
        stage.monitor.serve(stage.settings.host, stage.settings.metrics_port)
    stage.shutdown.follow_signals()
    stopping: asyncio.Future[Any] = asyncio.ensure_future(stage.shutdown.begun.wait())
    await server.start()
    watchdog = None
    try:
        loading = _in_daemon_thread(stage.prepare)
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            return  # A download or a load cannot be interrupted, so the exit ends it.
        loading.result()
        watchdog = asyncio.create_task(watch(stage.hang_limits))
        await server.set_serving(True)
        seconds = time.monotonic() - started
        logger.info(
            "serving %s on %s (%s) after %.0f s",
            stage.info.family or f"{stage.info.model}, to load on first use,",
            server.address,
            stage.info.device or stage.settings.device,
            seconds,
        )
        await stopping
        await server.set_serving(False)
        await stage.shutdown.drain(stage.settings.drain_seconds)
    finally:
        if watchdog:
            watchdog.cancel()
        await server.stop(_GRACE_SECONDS)


def _in_daemon_thread(work: Callable[[], None]) -> asyncio.Future[None]:
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(future)
