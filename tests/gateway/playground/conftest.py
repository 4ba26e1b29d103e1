import contextlib
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.gateway.scripted import gateway

FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--use-fake-device-for-media-stream",
)

# The limit only stops a hang.
expect.set_options(timeout=60_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def launch():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH: apt-get install chromium")
    async with async_playwright() as playwright:
        yield lambda *flags: playwright.chromium.launch(executable_path=chromium, args=[*FLAGS, *flags])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(launch):
    async with await launch() as launched:
        yield launched


@pytest.fixture(scope="module")
def visit(browser):
    """Opens a page, and fails if it throws, breaks its security policy or asks another host for anything."""

    @contextlib.asynccontextmanager
    async def visiting(url, browser=browser, **options):
        faults = []

        def on_request(request):
            if not request.url.removeprefix("blob:").startswith(url):
                faults.append(request.url)

        def on_console(message):
            if message.type == "error" and not message.text.startswith("Failed to load resource"):
                faults.append(message.text)

        async with await browser.new_context(**options) as context:
            page = await context.new_page()
            page.on("request", on_request)
            page.on("console", on_console)
            page.on("pageerror", lambda error: faults.append(error))
            await page.goto(url)
            yield page
        assert not faults

    return visiting


@pytest.fixture
def playground(visit):
    @contextlib.asynccontextmanager
    async def serving(*stages, browser=None, **settings):
        async with (
            gateway(*stages, **settings) as apis,
            visit(apis.gateway.settings.url, **browser or {}) as page,
        ):
            yield page

    return serving
