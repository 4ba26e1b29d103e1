"""A typed client for the gateway's gRPC service.

with serve() as client:
    reply = client.chat("Why is the sky blue?", speak=True)
reply.save("answer.wav")
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tutti import families
from tutti.client.asynchronous import AsyncClient
from tutti.client.blocking import Client
from tutti.client.requests import ChatOptions, Content, media, turn
from tutti.client.results import Picture, Reply, Transcript
from tutti.errors import SetupError
from tutti.flags import pop_keywords
from tutti.settings import DEFAULT_MODEL, ComputeSettings, ModelSettings
from tutti.stage_plan import each_model
from tutti.supervisor import Supervisor

__all__ = [
    "AsyncClient",
    "ChatOptions",
    "Client",
    "Content",
    "Picture",
    "Reply",
    "Transcript",
    "media",
    "serve",
    "turn",
]


@contextlib.contextmanager
def serve(model: str | Sequence[str] = DEFAULT_MODEL, **settings: Any) -> Iterator[Client]:
    """Runs a server for the length of the block, and gives a client that is connected to it.

    `model` may be a list. `settings` are the model and stage flags of `tutti serve`, such as
    `talker_device="cuda:1"`.
    """
    models = [model] if isinstance(model, str | os.PathLike) else model
    served = each_model(ModelSettings(**pop_keywords(settings, ModelSettings)), [*map(os.fspath, models)])
    compute = ComputeSettings(**pop_keywords(settings, ComputeSettings))
    overrides = {role: pop_keywords(settings, ComputeSettings, f"{role}_") for role in families.stage_names()}
    if settings:
        message = f"There is no setting {', '.join(settings)}. `tutti serve --help` lists them."
        raise SetupError(families.installed().with_errors(message))
    with (
        Supervisor(served, None, compute, overrides) as supervisor,
        Client(f"{supervisor.door.host}:{supervisor.door.grpc_port}") as client,
    ):
        yield client
