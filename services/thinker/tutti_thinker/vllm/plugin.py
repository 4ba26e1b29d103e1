"""The thinker's sampler inside vLLM, and the way into each of vLLM's processes.

The engine's configuration names `Sampler`, so each of them imports this module as it starts. Tutti needs no
entry point, which plain vLLM would load too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import ModelRegistry, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from tutti.v1.stage_pb2 import Sampling
from tutti_runtime.engine.sampler import SampleSpec, sample
from tutti_thinker.output.reply import Reply
from tutti_thinker.output.sampling_state import Choices
from tutti_thinker.vllm.model_folder import ARCHITECTURE
from tutti_thinker.vllm.watchdog import follow_stage

follow_stage()
ModelRegistry.register_model(ARCHITECTURE, "tutti_thinker.vllm.model:MediaThinker")


def sampling_params(reply: Reply, name: str) -> SamplingParams:
    """To vLLM every request is greedy. `Sampler` makes the choice, so that a seed gives the native reply."""
    sampling, end_ids = reply.choices.sampling, reply.choices.end_ids
    extra: dict[str, Any] = {"states": name} if reply.takes_rows else {}
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    if sampling.temperature or penalized or sampling.min_tokens:
        extra["choices"] = sampling.SerializeToString(), len(reply.prompt.ids), end_ids
    return SamplingParams(
        temperature=0,
        # A token's state is computed in the step after the one that chose it.
        max_tokens=reply.tokens_left + reply.takes_rows,
        ignore_eos=True,
        stop_token_ids=end_ids,
        logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra,
    )


@dataclass
class _Row:
    choices: Choices
    # The tokens that a resumed reply began with, which vLLM holds for part of the prompt.
    resumed: int
    # vLLM's own list, which it extends.
    output: list[int]

    def draw(self) -> SampleSpec:
        for token in self.output[self.choices.count - self.resumed :]:
            self.choices.add(token)
        return self.choices.draw()


def _new_row(params: SamplingParams, prompt: list[int], output: list[int]) -> _Row | None:
    if "choices" not in (params.extra_args or {}):
        return None
    sampling, prompt_rows, end_ids = params.extra_args["choices"]
    choices = Choices(Sampling.FromString(sampling), prompt[:prompt_rows], end_ids)
    for token in prompt[prompt_rows:]:
        choices.add(token)
    return _Row(choices, choices.count, output)


class Sampler(LogitsProcessor):
    def __init__(self, vllm_config: object, device: torch.device, is_pin_memory: bool) -> None:
        self._rows: dict[int, _Row] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._rows, batch_update, _new_row)

    def apply(self, logits: Tensor) -> Tensor:
        if self._rows:
            rows = torch.tensor(list(self._rows), device=logits.device)
            tokens = sample(logits.index_select(0, rows), [row.draw() for row in self._rows.values()])
            logits[rows, torch.tensor(tokens, device=logits.device)] = torch.inf
        return logits
