"""From a stage's settings to vLLM's engine arguments."""

import json
import os
from typing import Any

from tutti.engine_flags import check_vllm_devices
from tutti.errors import SetupError, quoted
from tutti.settings import DEFAULT_MEMORY_SHARE, ComputeSettings
from tutti.stage_plan import vllm_ranks
from tutti_runtime.backends import Backend

# These go to vLLM as they are.
_SHARED = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "enforce_eager",
    "tensor_parallel_size",
)
_FLAGS = (*_SHARED, "model", "dtype", "max_model_len", "gpu_memory_utilization", "limit_mm_per_prompt")
_FIXED = {
    "skip_tokenizer_init": True,
    "trust_remote_code": False,
    "generation_config": "vllm",
    # Its media cache and its profile are for encoders, which run in the stage.
    "mm_processor_cache_gb": 0,
    "skip_mm_profiling": True,
    "disable_log_stats": True,
    "logprobs_mode": "raw_logprobs",
    "max_logprobs": 20,
    "worker_extension_cls": "tutti_thinker.vllm.grammars.WorkerExtension",
}
_OWN = "Leave it out: the thinker needs its own value."
_REFUSALS = {
    **{name: f"Use --{name.replace('_', '-')}." for name in _FLAGS},
    **dict.fromkeys(
        (*_FIXED, "logits_processors", "kv_transfer_config", "hf_overrides", "hf_config_path"), _OWN
    ),
    "trust_remote_code": "Leave it out: Tutti runs no code from a checkpoint.",
    "device_ids": "Use --device.",
    "data_parallel_size": "Run several thinkers, and give the gateway all their addresses.",
    "speculative_config": "Leave it out: vLLM does not speculate with a sampler other than its own.",
}


def extra_arguments(settings: ComputeSettings) -> dict[str, Any]:
    given = {key.replace("-", "_"): value for key, value in json.loads(settings.engine_args or "{}").items()}
    for name in given:
        if name in _REFUSALS:
            raise SetupError(f"--engine-args cannot set {quoted(name)}. {_REFUSALS[name]}")
    return given


def engine_arguments(backend: Backend, spare_rows: int) -> dict[str, Any]:
    """`spare_rows` are added to the context that vLLM is given."""
    settings = backend.settings
    return {
        **{name: value for name in _SHARED if (value := getattr(settings, name)) is not None},
        **_FIXED,
        **extra_arguments(settings),
        "dtype": backend.dtype_name,
        # With -1 vLLM takes the model's context, or as much of it as the cache holds.
        "max_model_len": settings.max_model_len + spare_rows if settings.max_model_len else -1,
        "gpu_memory_utilization": _memory_share(backend),
        **({"device_ids": ids} if (ids := _device_ids(backend)) else {}),
    }


def show_only(ids: list[int], variable: str) -> None:
    """Hides the other cards from vLLM's processes. `ids` count among the cards that this process sees."""
    visible = [card.strip() for card in os.environ.get(variable, "").split(",") if card.strip()]
    if visible and max(ids) >= len(visible):
        raise SetupError(
            f"vLLM is to use the devices {ids}, but {variable} lists {len(visible)}. "
            "Change --device or --tensor-parallel-size."
        )
    # Ascend's driver takes them only in ascending order.
    os.environ[variable] = ",".join(visible[index] if visible else str(index) for index in sorted(ids))


def _memory_share(backend: Backend) -> float:
    """The stage's share of the device's memory, minus what its encoders use."""
    backend.release_spare_memory()
    held, total = backend.memory_use()
    taken = held / total * len(backend.parts)  # The encoders are all on the first device.
    share = backend.settings.gpu_memory_utilization or DEFAULT_MEMORY_SHARE
    if share <= taken:
        raise SetupError(
            f"The thinker's encoders take {taken:.2f} of the device's memory, which leaves none of "
            f"its share, {share}, to vLLM. Raise --gpu-memory-utilization."
        )
    return share - taken


def _device_ids(backend: Backend) -> list[int] | None:
    """The cards that --device lists, or else as many as are needed from the one that it names."""
    ranks = vllm_ranks(backend.settings)
    listed = [part.device.index for part in backend.parts]
    check_vllm_devices(len(listed), ranks)
    if len(listed) > 1:
        return listed
    return list(range(listed[0], listed[0] + ranks)) if listed[0] else None
