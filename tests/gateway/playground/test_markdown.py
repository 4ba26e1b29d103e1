"""A reply's Markdown is rendered, and can make the page neither run nor load anything."""

import asyncio
import random

import pytest
from playwright.async_api import expect

from tests.gateway.playground.page import type_in
from tests.gateway.scripted import ACCEPTED, DONE, Stage
from tutti.v1.thinker_pb2 import TextDelta, ThinkResponse

pytestmark = pytest.mark.asyncio(loop_scope="module")

RENDER = """async (texts) => {
  const { markdown } = await import("./playground/conversation/markdown.js");
  return texts.map((text) => {
    const holder = document.createElement("div");
    holder.append(...markdown(text));
    return holder.innerHTML.replace(/ (dir|tabindex|title|target|rel)="[^"]*"/g, "");
  });
}"""
RENDERED = {
    "**a** *b* _c_ ~~d~~": "<p><strong>a</strong> <em>b</em> <em>c</em> <del>d</del></p>",
    "`e*f*`": "<p><code>e*f*</code></p>",
    "***a*** *b **c** d* **e *f***": (
        "<p><em><strong>a</strong></em> <em>b <strong>c</strong> d</em> <strong>e <em>f</em></strong></p>"
    ),
    "这是**重点**。": "<p>这是<strong>重点</strong>。</p>",
    "# A\r\nb\nc\n\n---\n> d": "<h3>A</h3><p>b\nc</p><hr><blockquote><p>d</p></blockquote>",
    "A:\n2. b\n   - c\n\n3. d": (
        '<p>A:</p><ol><li value="2"><p>b</p><ul><li><p>c</p></li></ul></li><li value="3"><p>d</p></li></ol>'
    ),
    "```py\n# a\n\n  *b*\n```\nc": "<pre><code># a\n\n  *b*</code></pre><p>c</p>",
    "1.\ta\n\t+ b\n\t\t```\n\t\t\tc\n\t\t```": (
        '<ol><li value="1"><p>a</p><ul><li><p>b</p><pre><code>\tc</code></pre></li></ul></li></ol>'
    ),
    "|`a\\|b`|\n|-|": "<table><tr><th><code>a|b</code></th></tr></table>",
    "```\nstill open": "<pre><code>still open</code></pre>",
    "| a | b |\n|---|:-:|\n| `c` | d\\|e |": (
        "<table><tr><th>a</th><th>b</th></tr><tr><td><code>c</code></td><td>d|e</td></tr></table>"
    ),
    "[a](https://a.test/b_(c)), http://d.test.": (
        '<p><a href="https://a.test/b_(c)">a</a>, <a href="http://d.test">http://d.test</a>.</p>'
    ),
    "![a](https://a.test/b.png)": '<p><a href="https://a.test/b.png">Picture: a</a></p>',
    "<b>a</b> &amp;": "<p>&lt;b&gt;a&lt;/b&gt; &amp;amp;</p>",
}
UNCHANGED = [
    "2*3*4, 2 * 3 * 4, x**2 + y**2, snake_case_name and **open",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:c) [d](data:text/html,e) [f](/metrics) ![g](blob:h)",
]


async def test_markdown_is_rendered_and_stays_harmless(playground):
    chance = random.Random(0)
    pieces = [*"*_`~[]()!|\\>#-\n a", "1. ", "```", "](https://a.test)", "](javascript:a)", "<img src=a>"]
    noise = ["".join(chance.choices(pieces, k=40)) for _ in range(300)]
    floods = [piece * 5000 for piece in ("> ", "- ", "*a ", "[", "_a *b ", "`a``")]
    is_selected = asyncio.Event()

    async def think(requests, write):
        await write(ACCEPTED["thinker"])
        await write(ThinkResponse(delta=TextDelta(text="**Bold** ![a](a.png)\n\n*Half")))
        await is_selected.wait()
        await write(ThinkResponse(delta=TextDelta(text=" done*")))
        await write(ThinkResponse(done=DONE))

    async with playground(Stage("thinker", think)) as page:
        await type_in(page, "**Plain**")
        await page.locator("strong").select_text()
        is_selected.set()
        await expect(page.locator(".words em")).to_have_text("Half done")
        await expect(page.locator(".words p")).to_have_count(2)
        assert await page.evaluate("getSelection().toString()") == "Bold"
        assert await page.evaluate(RENDER, list(RENDERED)) == list(RENDERED.values())
        assert await page.evaluate(RENDER, UNCHANGED) == [f"<p>{text}</p>" for text in UNCHANGED]
        for html in await page.evaluate(RENDER, noise + floods):
            assert "<img" not in html
            assert html.count("<a ") == html.count('<a href="https://')
