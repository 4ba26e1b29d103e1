"""One served model: the replicas of its stages, and the choice of a compatible chain for each request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tutti.errors import UnavailableError
from tutti.pieces import media_of
from tutti.v1.gateway_pb2 import ModelStatus
from tutti.v1.prompt_pb2 import Prompt
from tutti.v1.stage_pb2 import (
    MODALITY_AUDIO,
    MODALITY_CODES,
    MODALITY_IMAGE,
    MODALITY_TEXT,
    MODALITY_VIDEO,
    Modality,
    StageInfo,
)
from tutti_gateway.routing.cache_affinity import CacheKeys
from tutti_gateway.routing.compatibility import incompatibility
from tutti_gateway.routing.pool import Pool
from tutti_gateway.routing.replica import Replica

Task = Literal["chat", "transcription", "speech", "images"]

# The stages that make each output, in the order of the chain.
ROLES_FOR = {
    MODALITY_TEXT: ("thinker",),
    MODALITY_CODES: ("thinker", "talker"),
    MODALITY_AUDIO: ("thinker", "talker", "code2wav"),
    MODALITY_IMAGE: ("diffusion",),
}
_VISUAL = (MODALITY_IMAGE, MODALITY_VIDEO)
_NO_KEYS = CacheKeys()
_TRY_AGAIN = "Try again once /health shows that it serves."


@dataclass(frozen=True)
class ReplicaSet:
    """The replicas of one stage of a model. Those that have never answered may belong to any model."""

    pool: Pool
    replicas: Sequence[Replica]
    # The latest info from one of them, even if all are down now. Empty if none has answered.
    info: StageInfo


@dataclass(frozen=True)
class Model:
    """A snapshot. After a wait, look the model up again."""

    # Empty until its first stage has answered, unless a flag or another stage has named it.
    name: str
    task: Task
    # By role, in the order of the chain.
    stages: Mapping[str, ReplicaSet]
    # The model that answers for it when a conversation has pictures or video.
    vision: "Model | None" = None

    @property
    def roles(self) -> list[str]:
        return list(self.stages)

    @property
    def info(self) -> StageInfo:
        """What its first stage says."""
        return next((stage.info for stage in self.stages.values()), StageInfo())

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.info.aliases)

    @property
    def inputs(self) -> list[Modality.ValueType]:
        own = list(self.info.inputs) if "thinker" in self.stages else [MODALITY_TEXT]
        seen = (self.vision.info.inputs or _VISUAL) if self.vision else ()
        return own + [kind for kind in _VISUAL if kind in seen and kind not in own]

    def known(self, role: str) -> StageInfo:
        """The latest info from its stage of this role, even if that is down now."""
        return self.stages[role].info if role in self.stages else StageInfo()

    def can(self, task: Task) -> bool:
        if self.task == "chat" and task == "speech":
            return "code2wav" in self.stages
        if self.task == "chat" and task == "transcription":
            return MODALITY_AUDIO in self.info.inputs or not self.info.role
        return task == self.task

    def for_prompt(self, prompt: Prompt) -> "Model":
        """Itself, or its vision model with its own talker and vocoder."""
        if not self.vision or not any(media.modality in _VISUAL for media in media_of(prompt)):
            return self
        speech = {role: stage for role, stage in self.stages.items() if role != "thinker"}
        return replace(self.vision, stages={"thinker": self.vision.stages["thinker"], **speech})

    def choose(
        self, roles: Sequence[str], keys: CacheKeys = _NO_KEYS, sender: Replica | None = None
    ) -> list[Replica]:
        """For each role, the best replica that serves and is compatible with the one before."""
        if not roles:
            return []
        stage, at_fault = self.stages[roles[0]], roles[0]
        if self.task == "speech" and self.info.takes:
            message = f"The talker of {self.name} reads a thinker's states. Give the gateway --thinker too."
            raise UnavailableError(message, code="stage_unavailable", stage="thinker")
        problems = [no_address(at_fault, name) for name in stage.pool.unresolved()]
        for replica in stage.pool.ranked(keys, stage.replicas):
            problem = problem_after(sender, replica)
            if not problem:
                try:
                    return [replica, *self.choose(roles[1:], keys, replica)]
                except UnavailableError as error:
                    problem, at_fault = error.message, error.stage or at_fault
            problems.append(problem)
        message = " ".join(dict.fromkeys(problems)) or f"No stage serves {self.name} yet. {_TRY_AGAIN}"
        raise UnavailableError(message, code="stage_unavailable", stage=at_fault)

    def problem(self, roles: Sequence[str] = ()) -> str:
        """Why a request that needs these roles (by default, all) cannot be served now, or ""."""
        try:
            self.choose(roles or self.roles)
        except UnavailableError as error:
            return error.message
        return ""

    def outputs(self, only_serving: bool = False) -> list[Modality.ValueType]:
        if self.task == "speech":
            return [] if only_serving and self.problem() else [MODALITY_AUDIO]
        return [
            output
            for output, roles in ROLES_FOR.items()
            if roles[-1] in self.stages and not (only_serving and self.problem(roles))
        ]

    def status(self) -> ModelStatus:
        problem, is_known = self.problem(), bool(self.info.role)
        return ModelStatus(
            name=self.name,
            aliases=self.info.aliases,
            task=self.task if is_known else "",
            inputs=self.inputs,
            outputs=self.outputs() if is_known else (),
            voices=self.known("talker").voices,
            max_model_len=self.known("thinker").max_model_len,
            vision_model=self.vision.name if self.vision else "",
            serving=not problem,
            problem=problem,
        )


def no_address(role: str, name: str) -> str:
    return f"The {role} at {name} is down: its name has no address yet. {_TRY_AGAIN}"


def problem_after(sender: Replica | None, replica: Replica) -> str:
    """Why `replica` cannot take the output of `sender` now, or ""."""
    if replica.problem:
        return f"The {replica} {replica.problem}. {_TRY_AGAIN}"
    if sender and (reason := incompatibility(sender.info, replica.info)):
        return (
            f"The {replica} ({replica.info.model}) does not fit the {sender} ({sender.info.model}): "
            f"{reason}. Start both with the same --model and --voice."
        )
    return ""
