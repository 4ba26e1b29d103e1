"""An image request on diffusion stages that fail."""

import pytest

from tests.gateway.scripted import Stage, gateway
from tutti.errors import SetupError


@pytest.mark.parametrize(("code", "status"), [("image_model_unavailable", 503), ("other", 500)])
async def test_only_a_model_that_did_not_load_is_a_503_and_no_other_replica_is_tried(code, status):
    async def fail(requests, write):
        raise SetupError("The model did not load.", code=code)

    stages = Stage("diffusion", fail), Stage("diffusion", fail)
    async with gateway(*stages) as apis:
        response = await apis.http.post("/v1/images/generations", json={"prompt": "A cup"})
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert sum(len(stage.starts) for stage in stages) == 1
