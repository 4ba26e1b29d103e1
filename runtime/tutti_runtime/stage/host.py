"""The process around a stage: its gRPC server, its health, start-up and shutdown."""

import asyncio
import contextlib
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import grpc
import psutil

from tutti import __version__, catalogue, logs, plugins, rpc, stage_tls, telemetry, tracing
from tutti.errors import SetupError, TuttiError, UnavailableError, explained
from tutti.memory import host_memory
from tutti.metrics import Reading
from tutti.priority import PRIORITY_KEY
from tutti.settings import StageSettings
from tutti.shutdown import DRAINING, Shutdown
from tutti.speculative_config import OFF
from tutti.v1 import stage_pb2_grpc
from tutti.v1.stage_pb2 import (
    DescribeRequest,
    DescribeResponse,
    PrioritizeRequest,
    PrioritizeResponse,
    SpeechLoad,
    StageInfo,
    StageLoad,
)
from tutti_runtime.stage.clock import call_priority
from tutti_runtime.stage.failures import exit_if_lost
from tutti_runtime.stage.load_meter import meter
from tutti_runtime.stage.loader import Loader
from tutti_runtime.stage.metrics import Monitor
from tutti_runtime.stage.scheduling.priorities import priorities
from tutti_runtime.stage.scheduling.speech_meter import speech_meter
from tutti_runtime.stage.watchdog import HangLimits, watch

if TYPE_CHECKING:
    from tutti_runtime.backends import Backend

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2


class Stage(stage_pb2_grpc.StageServiceServicer, stage_pb2_grpc.PriorityServiceServicer, ABC):
    """One role's servicer. The host builds it, attaches it, and calls `load` off the event loop."""

    role: ClassVar[str]
    service_name: ClassVar[str]
    default_port: ClassVar[int]
    # The share of the machine's cores that this role takes unless `--threads` is given.
    core_share: ClassVar[float]
    # What `--dtype auto` means for this role. "auto" leaves the choice to the device.
    auto_dtype: ClassVar[str] = "auto"
    hang_limits: ClassVar[HangLimits] = HangLimits()
    # For a load at first use that fails: the error's code, and what to do if memory ran out.
    unavailable_code: ClassVar[str] = "model_unavailable"
    memory_remedy: ClassVar[str] = "Give the stage another device"

    def __init__(self, settings: StageSettings) -> None:
        self.settings = settings
        self._info: StageInfo | None = None
        self._memory_use: Callable[[], tuple[int, int]] = _host_memory_use
        self._loader = Loader(self._prepare_for_requests)
        self.shutdown = Shutdown()
        # In logs and metrics, the thinker of a vision model is not counted as a replica of the main one.
        self.label = (
            "vision" if (self.role, settings.vision_model) == ("thinker", settings.model) else self.role
        )
        self.monitor = Monitor(self.label, self._readings, self._is_serving)

    @abstractmethod
    def attach(self, server: grpc.aio.Server) -> None:
        """Adds this role's service to the server."""

    @abstractmethod
    def load(self, family: Any, model: catalogue.Model, backend: "Backend") -> StageInfo:
        """Builds the `family` class and warms it up. Returns the fields that only this role knows."""

    @abstractmethod
    def current_load(self) -> StageLoad:
        """What the step loop is doing. The host adds the streams, the memory and the meter's counts."""

    def unloaded_info(self) -> StageInfo | None:
        """What is known without the model's files. None for a role that cannot load at first use."""
        return None

    def start(self) -> None:
        """Makes the stage ready to serve. With `--background`, the load is left to `wait_until_loaded`."""
        if self.settings.background and (info := self.unloaded_info()):
            info.role, info.version, info.unloaded = self.role, __version__, True
            self._info = info
        else:
            self.prepare()

    async def wait_until_loaded(self) -> None:
        if self.info.unloaded:
            await self._loader.wait()

    def _prepare_for_requests(self) -> None:
        name, started = self.info.model, time.monotonic()
        logger.info("loading %s", name)
        try:
            self.prepare()
        except Exception as error:
            problem = self._load_problem(name, error)
        else:
            logger.info("loaded %s after %.0f s", _summary(self.info), time.monotonic() - started)
            return
        logger.warning("%s", problem)
        # Outside `except`, since the first error's traceback holds the weights that were loaded so far.
        raise SetupError(problem, code=self.unavailable_code)

    def _load_problem(self, name: str, error: Exception) -> str:
        if isinstance(error, TuttiError):
            return error.message
        if explained(error).code == "out_of_memory":
            return (
                f"There is not enough memory to load {name}. {self.memory_remedy}, or lower the other "
                "stages' --gpu-memory-utilization."
            )
        logger.error("the model did not load", exc_info=error)
        return f"The model {name} did not load ({type(error).__name__}: {str(error)[:200]}). See the log."

    def prepare(self) -> None:
        """Loads the model now."""
        model = catalogue.resolve(self.settings.model)
        self.prepare_model(self.settings.model, catalogue.for_stage(self.role, model, self.settings))

    def prepare_model(self, title: str, model: catalogue.Model) -> None:
        # Imported only now: a stage that loads on first use should not pay for torch until then.
        from tutti_runtime.backends import select_backend
        from tutti_runtime.stage.memory import fit_to_device

        if self.role not in catalogue.roles(model, self.settings):
            raise SetupError(f"The model {title} has no {self.role} stage. Leave it out.")
        name = model.families()[self.role]
        asked = self.settings
        # A user who names a dtype or an engine expects exactly that, so no automatic int8.
        all_auto = (asked.quantization, asked.dtype, asked.engine) == ("auto", "auto", "native")
        compute = replace(asked, dtype=self.auto_dtype) if asked.dtype == "auto" else asked
        backend = select_backend(compute, self.core_share, (self.role, name), all_auto and model.suits_int8)
        self.settings = fit_to_device(self.role, asked, backend)
        kind = "asr" if model.is_asr else self.role
        family = plugins.load(f"families.{kind}", name, f"{kind} family")
        info = StageInfo(
            role=self.role,
            model=title,
            family=name,
            device=str(backend.device),
            dtype=backend.precision,
            version=__version__,
            tts_model=model.checkpoint if model.is_tts else "",
            stands_alone=model.is_asr or (model.is_tts and catalogue.resolve(title).is_tts),
        )
        try:
            info.MergeFrom(self.load(family, model, backend))
        except Exception:
            exit_if_lost(backend)  # A stage that loads at first use would stay healthy, and never load.
            raise
        backend.release_spare_memory()
        speech_meter.end_warm_up()
        for flag in _unused_flags(asked, info, has_cache=bool(self.current_load().blocks_total)):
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
            call_priority.set(rpc.metadata_value(context, PRIORITY_KEY))
            with self.shutdown.holding(), self.monitor.call(call_id, context):
                yield

    async def Describe(self, request: DescribeRequest, context: rpc.Context) -> DescribeResponse:
        async with rpc.reporting_errors(context):
            return self.describe()

    async def Prioritize(self, request: PrioritizeRequest, context: rpc.Context) -> PrioritizeResponse:
        priorities.update(request)
        return PrioritizeResponse(speech=_speech_load())

    def describe(self) -> DescribeResponse:
        response = DescribeResponse(info=self.info, load=meter.read(), draining=self.shutdown.begun.is_set())
        if self.info.model == self.settings.model:  # And not the --image-model that stands beside it.
            response.info.model, *aliases = dict.fromkeys(self.settings.names)
            response.info.aliases.extend(aliases)
        load = response.load
        load.memory_used_bytes, load.memory_total_bytes = self._memory_use()
        if response.info.unloaded:
            load.loading.CopyFrom(self._loader.progress(response.info.model))
        else:
            load.MergeFrom(self.current_load())
        load.speech.CopyFrom(_speech_load())
        load.streams = self.shutdown.open_calls
        return response

    def _is_serving(self) -> bool:
        return self._info is not None and not self.shutdown.begun.is_set()

    def _readings(self) -> list[Reading]:
        return [Reading({"stage": self.label}, self._info, self.describe().load)] if self._info else []


def _speech_load() -> SpeechLoad:
    load = speech_meter.read()
    load.listeners.update(priorities.listeners_by_gateway())
    return load


def _summary(info: StageInfo) -> str:
    if info.unloaded:
        return f"{info.model} (to load at first use)"
    return f"{info.family or info.model} ({info.device}, {info.dtype})"


def _host_memory_use() -> tuple[int, int]:
    """For a stage that has no back end yet."""
    return psutil.Process().memory_info().rss, host_memory.total_bytes()


def _unused_flags(settings: StageSettings, info: StageInfo, has_cache: bool) -> list[str]:
    """`tutti serve` gives each flag to every stage, so one that does not apply is no error."""
    asked_device = settings.device.removeprefix("torch:").partition(":")[0]
    unused = {
        "--device": asked_device not in ("auto", "cpu") and info.device == "cpu",
        "--dtype": settings.dtype not in ("auto", info.dtype) and info.dtype not in ("int8", "int16"),
        "--quantization": (settings.quantization == "int8" and info.dtype == "float32")
        or (settings.quantization == "int4" and info.dtype != "int8" and not has_cache),
        "--max-num-seqs": settings.max_num_seqs not in (None, info.max_num_seqs),
        "--max-model-len": settings.max_model_len and not has_cache,
        "--max-num-batched-tokens": settings.max_num_batched_tokens and not has_cache,
        "--kv-cache-memory-bytes": settings.kv_cache_memory_bytes and not has_cache,
        "--speculative-config": settings.speculative_config not in (None, OFF)
        and not (has_cache and info.role == "thinker"),
    }
    return [flag for flag, is_unused in unused.items() if is_unused]


def run_stage(role: str, settings: StageSettings) -> None:
    """Serves one stage until Ctrl-C or SIGTERM."""
    telemetry.opt_out()
    host(plugins.load("stages", role, "stage")(settings))


def host(stage: Stage) -> NoReturn:
    logs.start(stage.label, stage.settings.log_format, not stage.settings.disable_log_requests)
    with tracing.exporting(stage.label):
        rpc.run(_serve(stage))
    # The interpreter's own exit would abort a worker thread that is still inside torch.
    logging.shutdown()
    os._exit(0)


async def _serve(stage: Stage) -> None:
    started = time.monotonic()
    services = [stage.service_name, "tutti.v1.StageService", "tutti.v1.PriorityService"]
    tls, port = stage_tls.identity(stage.settings), stage.settings.port or stage.default_port
    server = rpc.Server(stage.settings.host, port, services, credentials=tls.for_server() if tls else None)
    stage.attach(server.grpc)
    stage_pb2_grpc.add_StageServiceServicer_to_server(stage, server.grpc)
    stage_pb2_grpc.add_PriorityServiceServicer_to_server(stage, server.grpc)
    if stage.settings.metrics_port:
        stage.monitor.serve(stage.settings.host, stage.settings.metrics_port)
    stage.shutdown.follow_signals()
    stopping: asyncio.Future[Any] = asyncio.ensure_future(stage.shutdown.begun.wait())
    await server.start()
    watchdog = None
    try:
        loading = asyncio.ensure_future(Loader(stage.start).wait())
        await asyncio.wait([loading, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            return  # A download or a load cannot be interrupted, so the exit ends it.
        loading.result()
        watchdog = asyncio.create_task(watch(stage.hang_limits))
        await server.set_serving(True)
        seconds = time.monotonic() - started
        logger.info("serving %s on %s after %.0f s", _summary(stage.info), server.address, seconds)
        await stopping
        await server.set_serving(False)
        await stage.shutdown.drain(stage.settings.drain_seconds)
    finally:
        if watchdog:
            watchdog.cancel()
        await server.stop(_GRACE_SECONDS)
