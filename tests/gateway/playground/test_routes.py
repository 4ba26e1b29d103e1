from tests.gateway.scripted import Stage, gateway
from tutti_gateway.playground.routes import PAGE_PATHS


async def test_the_pages_need_no_key_and_may_reach_nothing_outside():
    async with gateway(Stage("thinker"), api_key="secret") as apis:
        pages = {path: await apis.http.get(path) for path in PAGE_PATHS}
        others = [await apis.http.get(path) for path in ("/v1/models", "/playground/routes.py")]
    assert {page.status_code for page in pages.values()} == {200}
    assert [other.status_code for other in others] == [401, 401]
    assert pages["/playground/app.js"].headers["content-type"] == "text/javascript; charset=utf-8"
    rules = dict(rule.split(" ", 1) for rule in pages["/"].headers["content-security-policy"].split("; "))
    assert rules["default-src"] == "'none'"
    assert set(" ".join(rules.values()).split()) == {"'none'", "'self'", "blob:", "'script'"}
