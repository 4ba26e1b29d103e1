"""The playground as a person uses it."""

import asyncio
import itertools
import re

import httpx
import pytest
from playwright.async_api import expect

from tests.gateway.playground.page import (
    LISTEN,
    MARKUP,
    SENSES,
    ask,
    attach,
    button,
    downloaded,
    drone,
    file,
    first_sound,
    said,
    type_in,
)
from tests.gateway.scripted import ACCEPTED, DONE, Stage, chain, for_ever, gateway, talk, think, until, vocode
from tests.gateway.security.test_tls import certified, serving
from tutti.errors import InvalidRequestError
from tutti.v1.diffusion_pb2 import DrawStart
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_VIDEO, Notice
from tutti.v1.tensor_pb2 import Frame
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse
from tutti_diffusion.request import Capabilities, draw_limits, with_defaults

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_conversation_by_keyboard_alone(playground):
    thinker, talker, _ = stages = Stage("thinker"), Stage("talker", voices=["ann", "bo"]), Stage("code2wav")
    async with playground(*stages) as page:
        await ask(page, "One")
        for key in ("Tab", "Enter", "Tab", "ArrowDown", "Shift+Tab", "Shift+Tab"):
            await page.keyboard.press(key)
        await ask(page, "Two")
        await expect(page.locator(".words")).to_have_text(["Hello there."] * 2)
        await page.get_by_label("Instructions").fill("Be brief.")
        await page.get_by_label("Voice").select_option(label="Text only")
        await button(page, "New chat").press("Enter")
        await ask(page, "Three")
        await expect(page.locator(".stage > :first-child")).to_have_text(["thinker"])
    assert [start.voice for start in talker.starts] == ["ann", "bo"]
    assert said(thinker.starts[1]) == [("user", "One"), ("assistant", "Hello there."), ("user", "Two")]
    assert said(thinker.starts[2]) == [("system", "Be brief."), ("user", "Three")]


async def test_speech_plays_before_the_text_ends_and_can_be_played_again(playground):
    heard = asyncio.Event()

    async def think_slowly(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="Hello")))
        await write(ThinkResponse(frame=Frame(text="Hello")))
        await heard.wait()
        for _ in range(7):
            await write(ThinkResponse(frame=Frame(text="more")))
        await write(ThinkResponse(done=DONE))

    async with playground(*chain(think_slowly)) as page:
        await page.evaluate(LISTEN)
        await type_in(page, "Hi")
        await first_sound(page)
        heard.set()
        await expect(button(page, "Stop")).to_be_hidden()
        played = await page.evaluate("played")
        await expect(page.get_by_label("The spoken reply")).to_have_js_property("duration", 0.5)
        name, sound = await downloaded(page, "Save")
    assert (name, sound[:4], len(sound)) == ("hello.wav", b"RIFF", 44 + 24_000)
    assert sum(piece["seconds"] for piece in played) == pytest.approx(0.5)
    assert max(piece["peak"] for piece in played) == pytest.approx(0.25, abs=0.05)
    assert all(a["at"] + a["seconds"] <= b["at"] + 1e-9 for a, b in itertools.pairwise(played))


async def test_stop_ends_every_stage_and_the_sound_and_keeps_what_was_said(playground):
    async def ramble(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="Well,")))
        await write(ThinkResponse(frame=Frame(text="Well,")))
        await for_ever()

    thinker, *_ = stages = chain(ramble, code2wav=drone)
    async with playground(*stages) as page:
        await page.evaluate(LISTEN)
        await type_in(page, "One")
        await expect(page.locator(".words")).to_have_text("Well,")
        await first_sound(page)
        await button(page, "Stop").click()
        await expect(page.get_by_text("Stopped.")).to_be_visible()
        await until(lambda: not any(stage.open_calls for stage in stages))
        assert (await page.evaluate("played"))[-1].get("cut")
        await type_in(page, "Two")
        await expect(page.locator(".words")).to_have_text(["Well,"] * 2)
        await type_in(page, "Three")  # This interrupts, as Stop does.
        await expect(page.locator(".words")).to_have_text(["Well,"] * 3)
        await page.keyboard.press("Escape")
        await expect(page.get_by_text("Stopped.")).to_have_count(3)
    assert [text for _, text in said(thinker.starts[2])] == ["One", "Well,", "Two", "Well,", "Three"]


async def test_files_reach_the_model_and_others_are_refused(playground):
    pieces = []

    async def look(requests, write):
        pieces.extend([(await anext(requests)).media_piece for _ in range(3)])
        await think(requests, write)

    thinker = Stage("thinker", look, inputs=SENSES)
    files = [file("a.png", "image/png"), file("b.wav", "audio/wav"), file("c.mp4", "video/mp4")]
    async with playground(thinker) as page:
        async with page.expect_file_chooser() as choosing:
            await button(page, "Attach a file").click()
        extras = [file("d.pdf", "application/pdf"), file("e.png", "image/png")]
        await (await choosing.value).set_files(files + extras)
        await expect(page.get_by_role("alert")).to_contain_text("cannot take d.pdf")
        await button(page, "Options").click()
        await page.get_by_label("sound of videos").check()
        await button(page, "Remove e.png").click()
        await ask(page, "What are these?")
        await expect(page.locator(".question :is(img, audio, video)")).to_have_count(3)
    *media, words = thinker.starts[0].prompt.messages[0].parts
    assert [part.media.modality for part in media] == [MODALITY_IMAGE, MODALITY_AUDIO, MODALITY_VIDEO]
    assert pieces == [b"a.png", b"b.wav", b"c.mp4"]
    assert media[2].media.options.use_audio_in_video
    assert words.text == "What are these?"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("roles", "inputs", "offered"),
    [
        (["thinker"], [], set()),
        (["thinker"], [MODALITY_IMAGE], {"attach"}),
        (
            ["thinker", "talker", "code2wav", "diffusion"],
            SENSES,
            {"attach", "record", "go-live", "voice", "modes"},
        ),
        (["diffusion"], [], set()),
    ],
)
async def test_it_offers_only_what_is_served(playground, roles, inputs, offered):
    async with playground(*(Stage(role, inputs=inputs) for role in roles)) as page:
        placeholder = "Ask anything" if "thinker" in roles else "Describe a picture"
        await expect(page.get_by_placeholder(placeholder)).to_be_visible()
        controls = ("attach", "record", "go-live", "voice", "modes")
        assert {name for name in controls if await page.locator(f"#{name}").is_visible()} == offered


@pytest.mark.slow
async def test_it_waits_for_a_model_that_loads(playground):
    thinker = Stage("thinker")
    thinker.state = "loading"
    async with playground(thinker, Stage("diffusion")) as page:
        await expect(page.locator("#health")).to_contain_text("loading")
        await expect(button(page, "Send")).to_be_disabled()
        thinker.state = "serving"
        await button(page, "Why is the sky blue?").click()
        await expect(page.locator(".words")).to_have_text("Hello there.")
        await expect(page.locator("#health")).to_be_hidden()


async def test_the_controls_and_the_request_follow_the_choice_among_models(playground):
    plain, able = Stage("thinker", model="plain"), Stage("thinker", model="able", inputs=SENSES)
    async with playground(plain, able) as page:
        await expect(page.get_by_label("Model", exact=True)).to_have_value("plain")
        await expect(page.locator("#attach")).to_be_hidden()
        await page.get_by_label("Model", exact=True).select_option("able")
        await expect(page.locator("#attach")).to_be_visible()
        await button(page, "Why is the sky blue?").click()
        await expect(page.locator(".words")).to_have_text("Hello there.")
    assert (len(plain.starts), len(able.starts)) == (0, 1)


async def test_it_draws_in_the_models_own_sizes_and_steps(playground):
    model = Capabilities(side=256, multiple=32, default_steps=4, steps=range(2, 9))
    painter = Stage("diffusion", draw_limits=draw_limits(model, max_pixels=300 * 300))
    async with playground(Stage("thinker"), painter) as page:
        await page.get_by_label("Draw", exact=True).check()
        await button(page, "Options").click()
        sizes = await page.locator("#size option").evaluate_all("all => all.map(x => x.value)")
        await page.get_by_label("Picture size").select_option("288x192")
        await page.get_by_placeholder("4 (2 to 8)").fill("6")
        await page.get_by_label("Message").focus()
        await ask(page, "A grey wall")
        await expect(page.get_by_alt_text("A grey wall")).to_have_js_property("naturalWidth", 64)
        await expect(page.locator(".timeline")).to_contain_text("diffusion")
        name, picture = await downloaded(page, "Save")
    assert (name, picture[:4]) == ("a-grey-wall.png", b"\x89PNG")
    (start,) = painter.starts
    assert (start.prompt, start.width, start.height, start.steps) == ("A grey wall", 288, 192, 6)
    assert sizes[0] == "256x256"
    for width, height in (map(int, size.split("x")) for size in sizes):  # The stage accepts each.
        with_defaults(DrawStart(prompt="a", width=width, height=height), model, max_pixels=300 * 300)


async def test_it_asks_for_the_key_once(playground):
    async with playground(Stage("thinker"), api_key="sésame") as page:
        await page.get_by_label("API key").fill("barley")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
        await page.get_by_label("API key").fill("sésame")
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Message")).to_be_visible()
        await page.reload()
        await ask(page, "Hi")
        await expect(page.locator(".words")).to_have_text("Hello there.")


@pytest.mark.parametrize("has_begun", [pytest.param(False, marks=pytest.mark.slow), True])
async def test_a_failed_turn_is_shown_given_back_and_forgotten(playground, has_begun):
    async def fail(requests, write):
        if has_begun:
            await write(ACCEPTED["thinker"])
            await write(ThinkResponse(delta=TextDelta(text="Hm")))
        raise InvalidRequestError(f"It is too long. {MARKUP}")

    thinker = Stage("thinker", fail)
    async with playground(thinker) as page:
        await ask(page, "One")
        await expect(page.locator(".reply .problem")).to_have_text(f"It is too long. {MARKUP}")
        thinker.script = think
        await ask(page, " more")
    assert said(thinker.starts[1]) == [("user", "One more")]


async def test_text_stays_text_and_fits_a_phone(playground):
    long = MARKUP + "w" * 200

    async def echo(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(notice=Notice(message=long)))
        await write(ThinkResponse(delta=TextDelta(text=long, reasoning=long)))
        await write(ThinkResponse(frame=Frame(text=long)))
        await write(ThinkResponse(done=DONE))

    thinker = Stage("thinker", echo, model=long, inputs=SENSES)
    stages = thinker, Stage("talker", voices=[long]), Stage("code2wav"), Stage("diffusion")
    async with playground(*stages, browser={"viewport": {"width": 320, "height": 640}}) as page:
        await expect(page.get_by_label("Message")).to_be_visible()
        await attach(page, file(f"{long}.png".replace("/", ""), "image/png"))
        await ask(page, long)
        for place in ("#model", ".question p", ".words", ".reply .warning", ".reply details p"):
            await expect(page.locator(place)).to_have_text(long)
        await expect(page.locator("b, [onerror]")).to_have_count(0)
        assert (
            await page.evaluate("[document.documentElement.scrollWidth, scroller.scrollWidth]") == [320] * 2
        )
        await expect(page.locator("figcaption")).to_be_in_viewport()
        await expect(button(page, "Send")).to_be_in_viewport(ratio=1)
        colours = []
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
            colours.append(int(re.findall(r"\d+", colour)[0]))
        assert colours[0] > 200 > 50 > colours[1]


async def test_the_timeline_shows_work_apart_from_waiting_and_names_the_bottleneck(playground):
    def reporting(script, **seconds):
        async def write_with_times(write, response):
            if response.HasField("done"):
                response = type(response)(done={f"{name}_seconds": x for name, x in seconds.items()})
            await write(response)

        return lambda requests, write: script(requests, lambda response: write_with_times(write, response))

    stages = chain(
        reporting(think, total=30, hearing=10, work=20),
        reporting(talk, total=70, work=50, queue_wait=10, output_wait=10),
        reporting(vocode, total=80, work=8, input_wait=72),
    )
    async with playground(*stages) as page:
        await ask(page, "Hi")
        await expect(page.locator(".timeline .bottleneck")).to_have_text("Bottlenecktalker")
        await expect(page.locator(".stage")).to_have_text(
            ["hearing10.00 s", "thinker20.00 s", "talker50.00 s", "code2wav8.00 s"]
        )
        await expect(page.locator("figcaption")).to_contain_text("Waiting for the stage before")
        width = "all => all.map(x => x.getBoundingClientRect().width)"
        widths = await page.locator(".bar .work").evaluate_all(width)
        hearing, thinker = [await page.locator(f".{x} .bar").bounding_box() for x in ("hearing", "thinker")]
    assert [width / widths[2] for width in widths] == pytest.approx([0.2, 0.4, 1, 0.16], abs=0.01)
    assert thinker["x"] == pytest.approx(hearing["x"] + hearing["width"], abs=1)


@pytest.mark.slow
async def test_a_blocked_microphone_is_explained(playground):
    async with playground(Stage("thinker", inputs=SENSES), browser={"permissions": []}) as page:
        await button(page, "Record a question").click()
        await expect(page.get_by_role("alert")).to_contain_text("microphone")


@pytest.mark.slow
async def test_the_reference_shows_every_route(playground):
    async with playground(Stage("thinker")) as page:
        paths = (await (await page.request.get(f"{page.url}openapi.json")).json())["paths"]
        await page.get_by_role("link", name="API").click()
        await expect(page.locator("h2")).to_contain_text(list(paths))
        await expect(page.locator("section").first).to_contain_text("sampling_params_list")


async def test_a_spoken_question_gets_a_spoken_answer(launch, visit, compact, tmp_path):
    question = {"input": "What is the capital of France?", "response_format": "wav", "seed": 1}
    recording = tmp_path / "question.wav"
    recording.write_bytes(httpx.post(f"{compact.url}/v1/audio/speech", json=question, timeout=240).content)
    async with (
        await launch(f"--use-file-for-fake-audio-capture={recording}%noloop") as browser,
        visit(compact.url, browser, permissions=["microphone"]) as page,
    ):
        await page.evaluate(LISTEN)
        # The page sets no seed, and a small model may ramble.
        fixed = {"temperature": 0, "max_tokens": 24}
        await page.route(
            "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fixed)
        )
        await button(page, "Record a question").click()
        await expect(page.locator("#recorded")).to_have_text(re.compile(r"0:(0[3-9]|[1-5])"))
        await button(page, "Send the recording").click()
        await expect(page.locator(".heard")).to_contain_text("capital of France", ignore_case=True)
        await expect(page.locator(".words")).to_contain_text("Paris")
        await expect(page.locator(".stage > :first-child")).to_have_text(
            ["hearing", "thinker", "talker", "code2wav"]
        )
        await expect(page.locator(".timeline dl")).to_contain_text(re.compile(r"token\d.*First audio\d"))
        played = await page.evaluate("played")
    assert sum(piece["seconds"] for piece in played) > 1
    assert max(piece["peak"] for piece in played) > 0.05
    assert played[-1]["state"] == "running"


@pytest.mark.slow
async def test_it_works_over_tls(visit, tmp_path):
    async with (
        serving(certified(tmp_path), *chain()) as apis,
        visit(apis.gateway.settings.url, ignore_https_errors=True) as page,
    ):
        await ask(page, "Hi")
        await expect(page.locator(".reply")).to_contain_text("Hello there.")


async def test_another_origins_page_needs_to_be_allowed(browser):
    send = """([url, body, headers]) => fetch(url, { method: "POST", body, headers })
      .then((answer) => answer.headers.has("x-request-id") && answer.status, () => "blocked")"""
    body = '{"messages": [{"role": "user", "content": "Hi"}]}'
    async with gateway(Stage("thinker")) as site, await browser.new_context() as context:
        page = await context.new_page()
        await page.goto(f"{(origin := site.gateway.settings.url)}/health")
        for allowed, outcome, served in (((), "blocked", 0), ((origin,), 200, 2)):
            async with gateway(thinker := Stage("thinker"), allowed_origins=allowed) as apis:
                url = f"{apis.gateway.settings.url}/v1/chat/completions"
                # The first needs no preflight.
                for headers in ({}, {"content-type": "application/json", "authorization": "Bearer none"}):
                    assert await page.evaluate(send, [url, body, headers]) == outcome
            assert len(thinker.starts) == served


@pytest.mark.slow
async def test_a_model_that_loads_at_first_use_shows_its_progress(playground):
    is_loaded = asyncio.Event()

    async def load_and_think(requests, write):
        await is_loaded.wait()
        await think(requests, write)

    thinker = Stage("thinker", load_and_think, unloaded=True)
    loading = thinker.load.loading
    loading.model, loading.state = MARKUP, "downloading"
    loading.downloaded_bytes, loading.total_bytes = 250_000_000, 1_000_000_000
    async with playground(thinker) as page:
        await type_in(page, "Hi")
        await expect(page.locator(".reply")).to_contain_text(f"Downloading {MARKUP}: 250 of 1000 MB")
        assert await page.get_by_label("Loading the model").evaluate("bar => bar.position") == 0.25
        loading.state, loading.downloaded_bytes, loading.total_bytes = "loading", 0, 0
        await expect(page.locator(".reply")).to_contain_text(f"Loading {MARKUP}.")
        is_loaded.set()
        await expect(page.locator(".reply .words")).to_have_text("Hello there.")
        await expect(page.get_by_label("Loading the model")).to_be_hidden()
