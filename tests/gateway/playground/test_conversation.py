"""What the model is sent of a conversation, and what survives a reload."""

import pytest
from playwright.async_api import expect

from tests.gateway.playground.page import SENSES, ask, attach, button, file, said, type_in
from tests.gateway.scripted import ACCEPTED, DONE, Stage, chain, for_ever, think, until
from tutti.errors import InvalidRequestError
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse

pytestmark = pytest.mark.asyncio(loop_scope="module")

# The writes are queued, so a read that follows them ends after they have.
SAVED = "async () => { await (await import('./playground/storage.js')).load(''); }"


async def reload(page):
    await page.evaluate(SAVED)
    await page.reload()
    await expect(page.get_by_label("Message")).to_be_focused()


async def test_a_reload_keeps_everything_until_it_is_cleared(playground):
    async def ramble(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="Well,")))
        await for_ever()

    thinker, talker = Stage("thinker", inputs=SENSES), Stage("talker", voices=["ann", "bo"])
    async with playground(thinker, talker, Stage("code2wav")) as page:
        await attach(page, file("a.png", "image/png"))
        await ask(page, "One")
        thinker.script = ramble
        await type_in(page, "Two")
        await expect(page.locator(".words").last).to_have_text("Well,")
        await attach(page, file("b.png", "image/png"))
        await button(page, "Options").click()
        await page.get_by_label("Instructions").fill("Be brief.")
        await page.get_by_label("Voice").select_option(label="bo")
        await page.get_by_label("Message").fill("Thr")
        await reload(page)

        await expect(page.locator(".words")).to_have_text(["Hello there.", "Well,"])
        await expect(page.locator(".note")).to_have_text("The page was closed during this reply.")
        await expect(page.locator("article:first-child .name span")).to_have_text(
            ["a.png", "hello-there.wav"]
        )
        await expect(page.locator(".timeline")).to_have_count(1)
        thinker.script = think
        await ask(page, "ee")
        assert [text for _, text in said(thinker.starts[-1])] == [
            "Be brief.", "One", "Hello there.", "Two", "Well,", "Three"
        ]  # fmt: skip
        assert [len(message.parts) for message in thinker.starts[-1].prompt.messages[1::4]] == [2, 2]
        assert talker.starts[-1].voice == "bo"

        await button(page, "New chat").click()
        await reload(page)
        await expect(page.locator("article")).to_have_count(0)
        await button(page, "Options").click()
        await expect(page.get_by_label("Instructions")).to_have_value("Be brief.")
        async with page.expect_navigation():
            await button(page, "Erase saved data").click()
        await expect(page.get_by_label("Voice")).to_have_value("voice:ann")
        await expect(page.get_by_label("Instructions")).to_have_value("")


@pytest.mark.slow
async def test_storage_that_is_full_or_blocked_is_said_and_not_fatal(playground):
    block = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
      Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });
    }"""
    async with playground(Stage("thinker", inputs=SENSES), api_key="key") as page:
        devtools = await page.context.new_cdp_session(page)
        await devtools.send("Storage.overrideQuotaForOrigin", {"origin": page.url[:-1], "quotaSize": 1})
        for problem in ("storage is full", "does not let this page save"):
            await page.get_by_label("API key").fill("key")
            await page.keyboard.press("Enter")
            await attach(page, file("a.png", "image/png", bytes(1 << 20)))
            await ask(page, "Hi")
            await expect(page.locator(".words")).to_have_text("Hello there.")
            await expect(page.locator("#unsaved")).to_contain_text(problem)
            await page.add_init_script(block)
            await page.reload()


@pytest.mark.slow
async def test_damaged_storage_is_said_and_the_rest_is_kept(playground):
    damage = """async () => {
      const { save } = await import("./playground/storage.js");
      await Promise.all([save("turn/0", { words: null }), save("draft/files", 1)]);
      localStorage.setItem("tutti:/", "{");
    }"""
    async with playground(thinker := Stage("thinker")) as page:
        await ask(page, "One")
        await page.evaluate(damage)
        await reload(page)
        await expect(page.locator("#unsaved")).to_contain_text("cannot be read")
        await ask(page, "Two")
    assert [text for _, text in said(thinker.starts[-1])] == ["One", "Hello there.", "Two"]


@pytest.mark.slow
async def test_a_tab_does_not_undo_the_settings_of_another(playground):
    async with playground(Stage("thinker")) as page:
        other = await page.context.new_page()
        await other.goto(page.url)
        await expect(other.get_by_label("Message")).to_be_visible()
        await button(page, "Options").click()
        await page.get_by_label("Instructions").fill("Be brief.")
        await other.evaluate("async () => { while (!localStorage.length) await new Promise(setTimeout); }")
        await other.get_by_label("Message").fill("Hi")
        await reload(other)
        await expect(other.get_by_label("Message")).to_have_value("Hi")
        assert await other.get_by_label("Instructions").input_value() == "Be brief."


async def test_a_stopped_question_is_sent_again_without_a_file_that_cannot_be_read(playground):
    async def refuse_files(requests, write):
        for index, message in enumerate(thinker.starts[-1].prompt.messages):
            for number in (n for n, part in enumerate(message.parts) if part.HasField("media")):
                raise InvalidRequestError(f"messages[{index}].content[{number}]: It is broken.")
        await think(requests, write)

    async def stop(text):
        thinker.script, calls = for_ever, len(thinker.starts)
        await type_in(page, text)
        await until(lambda: len(thinker.starts) > calls)
        await button(page, "Stop").click()
        thinker.script = refuse_files

    async with playground(thinker := Stage("thinker", inputs=SENSES)) as page:
        await stop("One.")
        await attach(page, file("a.wav", "audio/wav"))
        await stop("Two.")
        await ask(page, "Three.")
        await expect(page.locator(".reply .warning")).to_contain_text("left out. a.wav: It is broken.")
        assert said(thinker.starts[-1]) == [("user", "One.Three.")]

        await attach(page, file("b.wav", "audio/wav"))
        await ask(page, "Four.")
        await expect(page.locator(".reply .problem")).to_have_text("b.wav: It is broken.")
        await expect(page.get_by_label("Message")).to_have_value("Four.")
        await expect(page.locator("#attachments li")).to_have_count(0)


async def test_a_full_conversation_loses_its_oldest_turns(playground):
    async def count(requests, write):
        """Each character is a token."""
        tokens = sum(len(text) for _, text in said(thinker.starts[-1]))
        if tokens >= 160:
            raise InvalidRequestError("Shorten the prompt.", code="context_length_exceeded")
        await write(ThinkResponse(accepted={"prompt_tokens": tokens}))
        await write(ThinkResponse(delta=TextDelta(text="k")))
        await write(ThinkResponse(done=DONE))

    def questions():
        return "".join(text[0] for role, text in said(thinker.starts[-1]) if role == "user")

    async with playground(thinker := Stage("thinker", count, max_model_len=160)) as page:
        for text in ("a" * 60, "b" * 60, "c" * 60):
            await ask(page, text)
        assert questions() == "bc"
        await expect(page.locator(".note")).to_contain_text("The conversation is full")
        await ask(page, "d" * 35)  # It fits, but leaves no room for a reply.
        assert questions() == "cd"
        await ask(page, "e" * 200)  # This question alone is too long, so nothing is forgotten for it.
        await expect(page.locator(".reply .problem")).to_have_text("Shorten the prompt.")
        await expect(page.locator(".forgotten")).to_have_count(2)


async def test_a_transcript_comes_at_once_and_a_warning_stays_with_its_recording(playground):
    transcripts = ["", " Good day."]

    async def hear(requests, write):
        await write(ThinkResponse(accepted={"transcripts": [text := transcripts.pop(0)]}))
        if not text:
            await write(ThinkResponse(notice={"message": "messages[0].content[0]: No speech was heard."}))
            await write(ThinkResponse(done=DONE))
        await for_ever()

    thinker, *_ = stages = Stage("thinker", hear, inputs=SENSES, asr_model="ears"), *chain()[1:]
    async with playground(*stages) as page:
        await attach(page, file("silent.wav", "audio/wav"))
        await ask(page, "")
        await attach(page, file("day.wav", "audio/wav"))
        await type_in(page, "")
        await expect(page.locator(".heard")).to_have_text(["Heard: no words", "Heard: Good day."])
        await button(page, "Stop").click()
        thinker.script = think
        await ask(page, "Well?")
        await expect(page.locator(".heard")).to_have_count(2)
        await expect(page.locator(".warning:visible")).to_have_text("silent.wav: No speech was heard.")
        await expect(page.locator("article").first.locator(".warning")).to_have_count(1)
    assert len(thinker.starts[1].prompt.messages) == 1
    assert said(thinker.starts[2]) == [("user", " Good day.Well?")]
