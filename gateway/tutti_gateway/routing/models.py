"""All served models: which one a request gets, and their health."""

import itertools
from collections.abc import Callable, Sequence

from tutti.errors import InvalidRequestError, NotFoundError, TuttiError, UnavailableError, quoted
from tutti.settings import DEFAULT_IMAGE_MODEL, DEFAULT_MODEL
from tutti.v1.gateway_pb2 import GatewayServiceDescribeResponse, StageStatus
from tutti.v1.stage_pb2 import MODALITY_IMAGE
from tutti_gateway.routing.discovery import discover
from tutti_gateway.routing.model import Model, Task, no_address, problem_after
from tutti_gateway.routing.openai_names import means_default
from tutti_gateway.routing.replica import Replica
from tutti_gateway.routing.stages import Stages

_VERBS: dict[Task, str] = {"chat": "chat", "speech": "speak", "transcription": "hear", "images": "draw"}
_ONLY: dict[Task, str] = {"speech": "speaks", "transcription": "transcribes", "images": "draws"}
_EXAMPLES: dict[Task, str] = {
    "chat": DEFAULT_MODEL,
    "speech": DEFAULT_MODEL,
    "transcription": "openai/whisper-base",
    "images": f"--image-model {DEFAULT_IMAGE_MODEL}",
}


class Models:
    def __init__(self, stages: Stages, required: Sequence[str]) -> None:
        self._stages, self._required = stages, required
        self._models: list[Model] = []
        self._discovered_from: object = None

    @property
    def all(self) -> list[Model]:
        """Never empty. The first is the default."""
        pools = self._stages.pools
        state = [(x, x.info, x.problem) for x in self._stages.replicas], [x.listed() for x in pools.values()]
        if state != self._discovered_from:
            self._models = discover(pools, self._required)
        self._discovered_from = state
        return self._models

    def find(self, name: str, task: Task) -> Model:
        """The model for a request. `name` may be empty."""
        model = self._named(name, task) or self._default(name, task)
        if model.can(task):
            return model
        if model.name in self._required and not model.info.role:
            raise _unavailable(model)
        only = f"only {_ONLY[model.task]}, and " if model.task in _ONLY else ""
        remedy = self.remedy(lambda other: other.can(task), _EXAMPLES[task])
        raise InvalidRequestError(
            f"The model {model.name or 'here'} {only}cannot {_VERBS[task]}. {remedy}",
            param="model",
            code="unsupported_modality",
        )

    def get(self, name: str) -> Model:
        """The model with this name, whatever its task. An empty name means the first."""
        model = next((model for model in self.all if not name or name in model.names), None)
        if model is None or not model.name:
            raise _unavailable(model) if model else self._not_found(name, self.all)
        return model

    def remedy(self, can: Callable[[Model], bool], example: str) -> str:
        """A sentence that names a model which `can`: a served one, or else `example`."""
        if able := next((model for model in self.all if model.info.role and can(model)), None):
            return f"Ask for the model {able.name!r}, which can."
        return f"Serve a model that can, as with `tutti serve {example}`."

    def problem(self) -> str:
        """Why the gateway is not healthy, or "". Only the first model and the required ones count."""
        first, *others = self.all
        required = [first, *(model for model in others if not set(model.names).isdisjoint(self._required))]
        return " ".join(filter(None, (model.problem() for model in required)))

    def describe(self) -> GatewayServiceDescribeResponse:
        first = self.all[0]
        outputs = first.outputs(only_serving=True)
        drawing = next((model for model in self.all if model.task == "images"), first)
        if drawing is not first and not drawing.problem():
            outputs.append(MODALITY_IMAGE)
        return GatewayServiceDescribeResponse(
            model=first.name,
            outputs=outputs,
            stages=self._stage_statuses(),
            models=[model.status() for model in self.all if model.name],
        )

    def _named(self, name: str, task: Task) -> Model | None:
        if not name:
            return None
        if model := next((model for model in self.all if name in model.names), None):
            # A client that knows one name sends it to every route, and the image model stands beside it.
            return self._default("", task) if (task, model.task) == ("images", "chat") else model
        return next((model for model in self.all if model.can(task) and name in _parts(model, task)), None)

    def _default(self, name: str, task: Task) -> Model:
        """The first model that does only this task, or else the first that can do it."""
        able = sorted((model for model in self.all if model.can(task)), key=lambda model: model.task != task)
        served = (other for model in able for other in model.names)
        if able and name and not means_default(name, task, served):
            raise self._not_found(name, able)
        expected = [model for model in self.all if model.name in self._required and not model.info.role]
        return (able or expected or self.all)[0]

    def _not_found(self, name: str, candidates: Sequence[Model]) -> TuttiError:
        if unnamed := next((model for model in candidates if not model.name), None):
            return _unavailable(unnamed)
        for replica in self._stages.replicas:
            if replica.state == "loading" and not replica.info.role:
                message = f"The model {quoted(name)} is not served yet. {problem_after(None, replica)}"
                return UnavailableError(message, code="stage_unavailable", stage=replica.role)
        choices = " or ".join(repr(model.name) for model in candidates)
        return NotFoundError(
            f"The model {quoted(name)} is not served here. Ask for {choices}, or leave `model` out.",
            param="model",
            code="model_not_found",
        )

    def _stage_statuses(self) -> list[StageStatus]:
        statuses = []
        for flag, pool in self._stages.pools.items():
            statuses += [self._status(flag, replica) for replica in pool.replicas]
            statuses += [
                StageStatus(role=flag, address=name, problem=no_address(pool.role, name))
                for name in pool.unresolved()
            ]
        return statuses

    def _status(self, flag: str, replica: Replica) -> StageStatus:
        """A replica serves if it can follow some serving replica of the stage before it, in some model."""
        problems = [
            problem_after(sender, replica)
            for model in self.all
            for before, stage in itertools.pairwise(model.stages.values())
            if replica in stage.replicas
            for sender in before.replicas
            if not sender.problem
        ] or [problem_after(None, replica)]
        return StageStatus(
            role=flag,
            address=replica.address,
            serving=not all(problems),
            problem=problems[0] if all(problems) else "",
            info=replica.info if replica.info.role else None,
            load=replica.load,
        )


def _parts(model: Model, task: Task) -> Sequence[str]:
    """The names of the models that do this task inside `model`."""
    if task == "speech":
        talker = model.known("talker")
        return (talker.model, talker.tts_model, talker.family if talker.tts_model else "")
    return (model.known("thinker").asr_model,) if task == "transcription" else ()


def _unavailable(model: Model) -> UnavailableError:
    return UnavailableError(model.problem(model.roles[:1]), code="stage_unavailable", stage=model.roles[0])
