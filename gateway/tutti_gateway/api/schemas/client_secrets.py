"""The body of POST /v1/realtime/client_secrets."""

from typing import Annotated, Any, Literal

from tutti_gateway.api.schemas.base import Schema, about
from tutti_gateway.api.schemas.fields import Integer, Range


class ExpiresAfter(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Integer, Range(10, 7200)] = 600


class ClientSecretRequest(Schema):
    expires_after: ExpiresAfter = ExpiresAfter()
    # The session checks this itself, as it does a `session.update`.
    session: dict[str, Any] = about("The settings, as in Realtime's `session.update`.", {})
