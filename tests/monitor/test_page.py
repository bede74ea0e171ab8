"""The page, in headless Chromium, while a server works."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cli.loop import FLAGS, ToolLoop
from tests.support.agent import GREP, TOOLS, Agent, call_text, filler, forgetful, results, thought
from tests.support.assets import scripted
from tests.support.process import launch
from tests.support.programs import program
from tests.support.protocols import CHAT, MESSAGES, system, user
from tests.support.server import serve
from tests.support.sweeps import full_only

MARKUP = "<img src=x onerror=alert(1)>"
# No name resolves, so the browser's own background traffic goes nowhere.
OFFLINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[OFFLINE])


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a dialog, a breach of the policy or a foreign request."""
    page, faults, origins = browser.new_page(viewport={"width": 1040, "height": 880}), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert faults == []
    assert len(origins) == 1


def test_a_live_tool_loop(page, tmp_path):
    with serve(scripted(), cache_disk_mib=16384, batch_size=128) as server:
        page.goto(server.url)
        expect(page.get_by_text("No requests yet")).to_be_visible()
        expect(page.get_by_text(f"strata connect claude --url {server.url}")).to_be_visible()
        rows, agent = page.locator("#requests > li"), Agent(server, MESSAGES)
        agent.salt = ""
        messages = [system(filler(1200)), user("Write the notes.")]
        for number, size in enumerate([300, 450, 200, 250, 400, 1300]):
            if number == 4:
                messages[5] = replace(messages[5], text=filler(60))
            answer = agent.ask(messages)
            messages += [forgetful(answer.turn), *results(answer.turn, filler(size, number))]
            expect(rows).to_have_count(number + 1)
            expect(rows.first).to_contain_text(f"{answer.cached_tokens:,} reused")
            expect(rows.first).to_contain_text("called write_file")
        expect(rows.first).to_contain_text(f"{answer.read_tokens:,} new")
        expect(rows.nth(1)).to_contain_text("tool result, changed")
        expect(page.locator("#requests .reread:visible")).to_have_count(1)
        expect(page.locator("#ram")).to_have_text(re.compile(r"[1-9][\d.]* MiB"))

        server.slow_decode(1)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(agent.ask, messages)
            expect(rows.first).to_contain_text(re.compile(r"Reading [3-9]\d%"))
            page.screenshot(path=os.environ.get("STRATA_SCREENSHOT") or tmp_path / "page.png")
            expect(rows.first).to_contain_text(re.compile(r"\d+ tokens, [\d.]+ a second"))
            server.slow_decode(0)
            running.result()
        expect(rows.first).to_contain_text("to first token")
    expect(page.get_by_role("status")).to_have_text("Server unreachable")


@full_only
def test_models_are_listed_loaded_and_unloaded(page, tmp_path):
    for name in (MARKUP, "small"):
        (tmp_path / f"{name}.gguf").symlink_to(scripted())
    with launch("--models-dir", tmp_path, *FLAGS, cache_dir=tmp_path / "cache") as server:
        page.goto(server.url)
        first, second = (page.locator("#models > li").nth(index) for index in range(2))
        expect(first).to_contain_text(MARKUP)
        first.get_by_role("button", name="Load").click()
        expect(first).to_contain_text(re.compile(r"[1-9][\d.]* MiB on CPU\s*loaded"))
        ToolLoop(0, model="small").play(server)
        row = page.locator("#requests > li")
        expect(row).to_contain_text(re.compile(r"small · python-httpx · [\d.]+ tokens a second"))
        second.get_by_role("button", name="Unload").click()
        expect(second.locator(".state")).to_have_text("unloaded")
        expect(page.locator("main img")).to_have_count(0)


def test_markup_stays_text(page, caplog):
    caplog.set_level(logging.INFO, "strata")
    with serve(scripted(), explain_text=True) as server:
        agent, name = Agent(server), f"{MARKUP}\n\x1b[2J"
        messages, _ = agent.loop([system("Be brief."), user("Go.")], 1)
        agent.ask([messages[0], user(MARKUP), *messages[2:]])
        agent.ask(messages, [*TOOLS, GREP | {"name": name}])

        page.goto(server.url)
        page.get_by_placeholder("cache_salt").fill(agent.salt)
        rows = page.locator("#requests > li")
        expect(rows.nth(0)).to_contain_text(f"tools[{MARKUP}")
        expect(rows.nth(1).locator("q")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    assert rf"tools[{MARKUP}\n\u001b[2J]" in caplog.text
    assert all(message.isprintable() for message in caplog.messages)


def test_a_key_is_asked_for_and_shows_its_own_requests(page):
    with serve(scripted(), api_keys=("ann", "bob")) as server:
        for key in ("ann", "bob", "bob"):
            body = CHAT.body([user("Hi")], [], max_tokens=1)
            server.http.post(CHAT.path, json=body, headers={"x-api-key": key})
        page.goto(server.url)
        for key, text in (("eve", "refused that key"), ("ann", "hit the token limit")):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(text)).to_be_visible()
        page.reload()
        expect(page.locator("#requests > li")).to_have_count(1)

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("body")).not_to_have_css("background-color", light)


def test_repairs_broken_calls_and_refusals_are_named_everywhere(page, caplog):
    caplog.set_level(logging.INFO, "strata")
    call = call_text("Grep", pattern="x")
    with serve(scripted()) as server:
        agent = Agent(server)
        repaired = agent.ask([user("Go.")], say=thought("Hm.", call))
        broken = agent.ask([user("Go.")], say=thought("Hm.", call.partition("</param")[0]))
        assert repaired.body["strata"]["repairs"] == [{"kind": "tool_name", "tool": "grep"}]
        assert broken.body["strata"]["broken_calls"] == [{"kind": "syntax", "tool": "grep"}]
        metrics = server.http.get("/metrics").text
        assert 'strata_repairs_total{kind="tool_name"} 1' in metrics
        assert 'strata_broken_calls_total{kind="syntax"} 1' in metrics

        page.goto(server.url)
        page.get_by_placeholder("cache_salt").fill(agent.salt)
        rows = page.locator("#requests > li")
        expect(rows.nth(0)).to_contain_text("Broken call: syntax (grep)")
        expect(rows.nth(1)).to_contain_text("Repaired: tool name (grep)")

        too_long = CHAT.body([user("word " * 20_000)], []) | {"cache_salt": agent.salt}
        server.http.post(CHAT.path, json=too_long)
        expect(rows.nth(0)).to_contain_text(re.compile("Refused.*context overflow.*maximum", re.S))
    assert 'repair=tool_name:"grep"' in caplog.text
    assert 'broken_call=syntax:"grep"' in caplog.text
