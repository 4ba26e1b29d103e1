"""The thinker's sampler inside vLLM, and the setup of each of vLLM's processes.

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
from tutti_thinker.grammar.constraint import Constraint, Phase
from tutti_thinker.output.reply import Reply
from tutti_thinker.output.sampling_state import SamplingState
from tutti_thinker.vllm.grammars import compiled
from tutti_thinker.vllm.model_folder import ARCHITECTURE
from tutti_thinker.vllm.watchdog import exit_with_stage

exit_with_stage()
ModelRegistry.register_model(ARCHITECTURE, "tutti_thinker.vllm.model:MediaThinker")


def sampling_params(reply: Reply, name: str) -> SamplingParams:
    """To vLLM every request is greedy. `Sampler` makes the choice, so that a seed gives the native reply."""
    sampling, end_ids = reply.sampling_state.sampling, reply.sampling_state.end_ids
    extra: dict[str, Any] = {"states": name} if reply.takes_rows else {}
    penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    if constraint := reply.sampling_state.constraint:
        extra["grammar"] = (
            name,
            constraint.grammar.source,
            int(constraint.grammar.content),
            int(constraint.first_phase),
        )
    if sampling.temperature or penalized or sampling.min_tokens or sampling.logit_bias or constraint:
        extra["sampling_state"] = sampling.SerializeToString(), len(reply.prompt.ids), end_ids
    named_ids = list(sampling.logprob_token_ids)
    return SamplingParams(
        temperature=0,
        # A token's state is computed in the step after the one that chose it.
        max_tokens=reply.tokens_left + reply.takes_rows,
        ignore_eos=True,
        stop_token_ids=end_ids,
        logprobs=sampling.logprobs if sampling.HasField("logprobs") and not named_ids else None,
        logprob_token_ids=named_ids or None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=extra,
    )


@dataclass
class _Sequence:
    sampling_state: SamplingState
    # The tokens that a resumed reply began with, which vLLM treats as part of the prompt.
    resumed: int
    # vLLM's own list, which it extends.
    output: list[int]

    def sample_spec(self) -> SampleSpec:
        for token in self.output[self.sampling_state.count - self.resumed :]:
            self.sampling_state.add(token)
        return self.sampling_state.sample_spec()


def _new_sequence(params: SamplingParams, prompt: list[int], output: list[int]) -> _Sequence | None:
    if "sampling_state" not in (params.extra_args or {}):
        return None
    sampling, prompt_rows, end_ids = params.extra_args["sampling_state"]
    constraint = None
    if "grammar" in params.extra_args:
        *grammar, phase = params.extra_args["grammar"]
        constraint = Constraint(compiled(*grammar).result(), Phase(phase))
    sampling_state = SamplingState(Sampling.FromString(sampling), prompt[:prompt_rows], end_ids, constraint)
    for token in prompt[prompt_rows:]:
        sampling_state.add(token)
    return _Sequence(sampling_state, sampling_state.count, output)


class Sampler(LogitsProcessor):
    def __init__(self, vllm_config: object, device: torch.device, is_pin_memory: bool) -> None:
        self._sequences: dict[int, _Sequence] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._sequences, batch_update, _new_sequence)

    def apply(self, logits: Tensor) -> Tensor:
        if self._sequences:
            indices = torch.tensor(list(self._sequences), device=logits.device)
            specs = [sequence.sample_spec() for sequence in self._sequences.values()]
            tokens = sample(logits.index_select(0, indices), specs)
            logits[indices, torch.tensor(tokens, device=logits.device)] = torch.inf
        return logits
