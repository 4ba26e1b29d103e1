"""Works out the served models, and which replicas belong to each, from what the stages describe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from tutti.v1.stage_pb2 import StageInfo
from tutti_gateway.routing.compatibility import incompatibility, is_alike
from tutti_gateway.routing.model import Model, ReplicaSet
from tutti_gateway.routing.pool import Pool


def discover(pools: Mapping[str, Pool], required: Sequence[str]) -> list[Model]:
    """The `required` models in their order, then the others in the order of their roles and addresses."""
    models = list(_thinker_models(pools))
    may_load = "thinker" in pools and pools["thinker"].has_unanswered()
    models += _speech_models(pools, may_chat=may_load or any(model.task == "chat" for model in models))
    if pool := pools.get("diffusion"):
        models += [Model(stage.info.model, "images", {"diffusion": stage}) for stage in _by_model(pool)]
    # What a required model does is not known until it answers. Until then, it fails every request.
    unanswered = _replicas_of(next(iter(pools.values())), StageInfo())
    first = [_named(models, name) or Model(name, "chat", {"thinker": unanswered}) for name in required]
    unique = {id(model): model for model in (*first, *models)}
    return _with_vision(list(unique.values()), pools)


def _thinker_models(pools: Mapping[str, Pool]) -> Iterator[Model]:
    thinkers = _by_model(pools["thinker"]) if "thinker" in pools else []
    for thinker in thinkers:
        if thinker.info.stands_alone:
            yield Model(thinker.info.model, "transcription", {"thinker": thinker})
        else:
            yield _chat_model(thinker, pools)


def _chat_model(thinker: ReplicaSet, pools: Mapping[str, Pool]) -> Model:
    stages = {"thinker": thinker}
    if "talker" in pools and (talker := _next_stage(thinker, pools["talker"])):
        stages |= _with_code2wav(talker, pools)
    return Model(thinker.info.model, "chat", stages)


def _speech_models(pools: Mapping[str, Pool], may_chat: bool) -> Iterator[Model]:
    """A talker that was started for a chat model counts only if the gateway has no chat model at all."""
    for talker in _by_model(pools["talker"]) if "code2wav" in pools else ():
        if talker.info.stands_alone or not may_chat:
            yield Model(talker.info.model, "speech", _with_code2wav(talker, pools))


def _with_code2wav(talker: ReplicaSet, pools: Mapping[str, Pool]) -> dict[str, ReplicaSet]:
    if "code2wav" not in pools:
        return {"talker": talker}
    # A talker is of no use without a vocoder, so a missing one must show as a fault.
    missing = _replicas_of(pools["code2wav"], StageInfo())
    return {"talker": talker, "code2wav": _next_stage(talker, pools["code2wav"]) or missing}


def _with_vision(models: list[Model], pools: Mapping[str, Pool]) -> list[Model]:
    """Links each model to its vision model. One at --vision is served only if a thinker names it."""
    wanted = dict.fromkeys(model.info.vision_model for model in models if model.info.vision_model)
    if pool := pools.get("vision"):
        for name in wanted:
            info = next((info for info in pool.infos() if info.model == name), StageInfo())
            if not _named(models, name) and (info.role or pool.has_unanswered()):
                models.append(replace(_chat_model(_replicas_of(pool, info), pools), name=name))
    chat = [model for model in models if model.task == "chat"]
    return [replace(model, vision=_named(chat, model.info.vision_model)) for model in models]


def _next_stage(sender: ReplicaSet, pool: Pool) -> ReplicaSet | None:
    """The stage that has the sender's model name. Without one, a stage that it can share or borrow."""
    name = sender.info.model
    own = {name, *(replica.info.model for replica in sender.replicas)}
    others = {info.model for info in sender.pool.infos()} - own
    # Weights that read tensors suit only their own model, even where the widths agree. Text suits any.
    usable = [info for info in pool.infos() if info.model not in others or not info.takes]
    best = min(
        usable,
        key=lambda info: (info.model != name, bool(incompatibility(sender.info, info)), info.stands_alone),
        default=None,
    )
    if pool.has_unanswered() and (best is None or _may_have_own(sender.info, best)):
        return _replicas_of(pool, StageInfo())
    if best is None:
        return None
    # During a rolling update to another model, the same voice runs under both names.
    return _replicas_of(pool, best, {info.model for info in usable if is_alike(info, best)})


def _may_have_own(sender: StageInfo, borrowed: StageInfo) -> bool:
    """Whether a talker that is still loading may be the thinker's own, so that it should not borrow yet."""
    is_foreign_voice = borrowed.role == "talker" and not borrowed.takes and borrowed.model != sender.model
    return is_foreign_voice and (bool(sender.gives) or borrowed.stands_alone)


def _by_model(pool: Pool) -> list[ReplicaSet]:
    """One set for each model name. Until a replica has answered, one set with no name."""
    return [_replicas_of(pool, info) for info in pool.infos() or [StageInfo()]]


def _replicas_of(pool: Pool, info: StageInfo, other_names: Collection[str] = ()) -> ReplicaSet:
    names = {"", info.model, *other_names}
    return ReplicaSet(pool, [replica for replica in pool.replicas if replica.info.model in names], info)


def _named(models: Sequence[Model], name: str) -> Model | None:
    return next((model for model in models if name and name in model.names), None)
