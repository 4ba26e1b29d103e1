"""Checks that vLLM can run this thinker, sets its environment, and only then imports it."""

import importlib.util
import os
from importlib import metadata
from typing import TYPE_CHECKING

from tutti import telemetry
from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings
from tutti_thinker.family import ThinkerFamily
from tutti_thinker.vllm.arguments import extra_arguments
from tutti_thinker.vllm.quantized import refuse_unreadable
from tutti_thinker.vllm.watchdog import STAGE_VARIABLE

if TYPE_CHECKING:
    from tutti_thinker.vllm.engine import VllmEngine

VERSION = "0.32.0"
# vllm-ascend has no release for `VERSION`. Each of its releases has the number of the vLLM that it is for.
ASCEND_VERSION = "0.23.0"
_REMEDY = (
    f"Run `pip install vllm=={VERSION}` in the thinker's environment (on Ascend, `make install-vllm`), "
    "or leave out --engine vllm."
)


def load_vllm_engine(
    settings: ComputeSettings, family: type[ThinkerFamily], files: ModelFiles | None = None
) -> type["VllmEngine"]:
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

        check_versions(vllm.__version__, ascend_version())
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

        from tutti_thinker.vllm.engine import VllmEngine
    except ImportError as error:
        raise SetupError(f"The installed vLLM cannot be used ({error}). {_REMEDY}") from error
    if files and not ascend_version():  # Each Ascend back end knows what vllm-ascend runs on its chip.
        refuse_unreadable(files, QUANTIZATION_METHODS)
    return VllmEngine


def ascend_version() -> str | None:
    try:
        return metadata.version("vllm-ascend")
    except metadata.PackageNotFoundError:
        return None


def check_versions(vllm: str, ascend: str | None) -> None:
    """The engine relies on vLLM's internals. A change in them can give wrong output and no error."""
    found = {version.partition("+")[0] for version in (vllm, ascend) if version}
    if found != {ASCEND_VERSION} and (ascend or found != {VERSION}):
        installed = f"vLLM {vllm}" + (f" with vllm-ascend {ascend}" if ascend else "")
        raise SetupError(
            f"Tutti has not been checked with {installed}, only with vLLM {VERSION}, and with vLLM and "
            f"vllm-ascend {ASCEND_VERSION}. {_REMEDY}"
        )
