"""Checks that vLLM can run this thinker, sets its environment, and only then imports it."""

import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from tutti import telemetry
from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.vllm.arguments import extra_arguments
from tutti_thinker.vllm.watchdog import STAGE_VARIABLE

if TYPE_CHECKING:
    from tutti_thinker.vllm.engine import VllmEngine

logger = logging.getLogger(__name__)

VERSION = "0.32.0"
_REMEDY = f"Run `pip install vllm=={VERSION}` in the thinker's environment, or leave out --engine vllm."


def load_vllm_engine(settings: ComputeSettings, family: type[ThinkerFamily]) -> type["VllmEngine"]:
    if family.fillers:
        raise SetupError(
            f"--engine vllm cannot run {family.__name__}, which must keep step with its talker: vLLM cannot "
            "pause a request. Leave out --engine vllm."
        )
    if family.decoder_name != ThinkerFamily.decoder_name:
        raise SetupError(
            f"--engine vllm cannot run {family.__name__}: it does not load a decoder that is stored as "
            f"{family.decoder_name}. Leave out --engine vllm."
        )
    extra_arguments(settings)
    if importlib.util.find_spec("vllm") is None:
        raise SetupError(f"--engine vllm needs vLLM, which is not installed. {_REMEDY}")
    telemetry.opt_out()
    os.environ[STAGE_VARIABLE] = str(os.getpid())
    # gRPC's threads are running, so a fork is not safe.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # The second model runner has another interface for samplers, and only 32 bits for a position.
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    try:
        import vllm

        from tutti_thinker.vllm.engine import VllmEngine
    except ImportError as error:
        raise SetupError(f"The installed vLLM cannot be used ({error}). {_REMEDY}") from error
    if vllm.__version__.partition("+")[0] != VERSION:
        logger.warning("this is vLLM %s, and Tutti is tested with %s", vllm.__version__, VERSION)
    return VllmEngine
