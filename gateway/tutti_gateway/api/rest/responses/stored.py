"""The routes that read and delete a stored response."""

import json

from fastapi import FastAPI, Request, Response

from tutti.errors import NotFoundError, quoted
from tutti_gateway.api.encoding import json_response
from tutti_gateway.api.rest.responses.store import ResponseStore, StoredResponse, not_found
from tutti_gateway.api.schemas.base import validated
from tutti_gateway.api.schemas.errors import invalid
from tutti_gateway.api.schemas.text.responses import ItemListQuery, RetrieveQuery


def add_stored_routes(app: FastAPI, store: ResponseStore) -> None:
    def find(response_id: str) -> StoredResponse:
        if not (found := store.find(response_id)):
            raise NotFoundError(f"The response {not_found(response_id)}", code="response_not_found")
        return found

    @app.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str, request: Request) -> Response:
        validated(RetrieveQuery.model_validate, dict(request.query_params))
        return Response(find(response_id).json, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        find(response_id)
        store.remove(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get("/v1/responses/{response_id}/input_items")
    async def input_items(response_id: str, request: Request) -> Response:
        query = validated(ItemListQuery.model_validate, dict(request.query_params))
        items = find(response_id).input[:: 1 if query.order == "asc" else -1]
        if query.after:
            # The last one, so that paging ends even if a client gave two items the same id.
            if (start := {item.id: n for n, item in enumerate(items, 1)}.get(query.after)) is None:
                raise invalid("after", f"is {quoted(query.after)}, which is no input item of this response.")
            items = items[start:]
        page = items[: query.limit]
        ends = {"first_id": page[0].id if page else None, "last_id": page[-1].id if page else None}
        data = [json.loads(item.json) for item in page]
        return json_response({"object": "list", "data": data, "has_more": len(items) > len(page), **ends})
