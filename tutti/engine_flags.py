"""Which of a thinker's flags its engine can honour. It needs no engine, so `tutti doctor` asks it too."""

from tutti.errors import SetupError
from tutti.settings import ComputeSettings
from tutti.speculative_config import OFF


def check_engine_flags(settings: ComputeSettings) -> None:
    if settings.engine == "vllm":
        if settings.quantization == "int4":
            raise SetupError(
                "--quantization int4 is for the native engine. Give vLLM a quantized checkpoint, or one of "
                "its own methods in --engine-args, and use --talker-quantization for the talker."
            )
        if settings.speculative_config not in (None, OFF):
            raise SetupError(
                "--speculative-config is for the native engine: vLLM does not speculate with a sampler other "
                "than its own, and the thinker needs Tutti's. Leave out this flag or --engine vllm."
            )
    elif settings.tensor_parallel_size > 1 or settings.engine_args:
        flag = "--engine-args" if settings.engine_args else "--tensor-parallel-size"
        raise SetupError(
            f"{flag} is for vLLM. Add --engine vllm, or leave it out; "
            "the native engine splits its layers over cards with --device A,B."
        )


def check_vllm_devices(listed: int, ranks: int) -> None:
    if listed not in (1, ranks):
        raise SetupError(
            f"--device lists {listed} devices, but vLLM is to use {ranks}. "
            f"Add --tensor-parallel-size {listed}, or name only the first."
        )
