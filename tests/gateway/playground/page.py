"""What the playground's tests do to the page, and read from it."""

import numpy as np
from playwright.async_api import expect

from tests.gateway.scripted import ACCEPTED, for_ever
from tutti import tensors
from tutti.v1.code2wav_pb2 import VocodeResponse
from tutti.v1.stage_pb2 import MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_TEXT, MODALITY_VIDEO

SENSES = [MODALITY_TEXT, MODALITY_AUDIO, MODALITY_IMAGE, MODALITY_VIDEO]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# Records each piece of audio that the page gives to the sound card, and whether it was cut off.
LISTEN = """() => {
  window.played = [];
  const { start, stop } = AudioBufferSourceNode.prototype;
  AudioBufferSourceNode.prototype.start = function (at) {
    const peak = this.buffer.getChannelData(0).reduce((a, b) => Math.max(a, b));
    played.push((this.noted = { at, seconds: this.buffer.duration, peak, state: this.context.state }));
    start.call(this, at);
  };
  AudioBufferSourceNode.prototype.stop = function () {
    this.noted.cut = true;
    stop.call(this);
  };
}"""


def button(page, name):
    return page.get_by_role("button", name=name)


async def type_in(page, text):
    await expect(page.get_by_label("Message")).to_be_focused()
    await page.keyboard.insert_text(text)
    await page.keyboard.press("Enter")


async def ask(page, text):
    turns = await page.locator("article").count()
    await type_in(page, text)
    await expect(page.locator(".reply[aria-busy=false]")).to_have_count(turns + 1)


async def first_sound(page):
    await page.evaluate("async () => { while (!played.length) await new Promise(requestAnimationFrame); }")


def said(start):
    return [(turn.role, "".join(part.text for part in turn.parts)) for turn in start.prompt.messages]


def file(name, kind, data=None):
    return {"name": name, "mimeType": kind, "buffer": data or name.encode()}


async def attach(page, *files):
    await expect(page.locator("#attach")).to_be_visible()
    await page.locator("#files").set_input_files(files)
    await expect(page.locator("#attachments li").last).to_contain_text(files[-1]["name"])


async def downloaded(page, name):
    """The name and the bytes of the file that the link saves."""
    async with page.expect_download() as saving:
        await page.get_by_role("link", name=name).click()
    download = await saving.value
    return download.suggested_filename, (await download.path()).read_bytes()


async def drone(requests, write):
    """A vocoder that gives twenty seconds at once, and never ends."""
    await write(ACCEPTED["code2wav"])
    await write(VocodeResponse(audio={"samples": tensors.encode(np.zeros(16_000 * 20, np.float32))}))
    await for_ever()
