"""Uses the console as someone on call would."""

import os
import re
import shutil
import sys
import time
import urllib.error
import urllib.request

from playwright.sync_api import expect, sync_playwright

TOKEN, READ_ONLY_TOKEN, CONSOLE, READ_ONLY, *GATEWAYS = sys.argv[1:]
MARKUP = "<img src=x onerror=alert(1)>\"'"
PATIENCE_MS = 60_000


def statuses(tenant):
    """Sends a request to each gateway."""
    found = []
    for gateway in GATEWAYS:
        try:
            found.append(urllib.request.urlopen(urllib.request.Request(gateway, headers={"x-tenant": tenant})).status)
        except urllib.error.HTTPError as error:
            found.append(error.code)
    return found


def both_answer(tenant, status):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while statuses(tenant) != [status, status]:
        assert time.monotonic() < deadline, f"{tenant} never got {status}"
        time.sleep(0.5)


def have(step):
    print(step)
    input()


def confirm(page, button, **fields):
    button.click()
    for name, text in fields.items():
        page.locator(f"dialog [name={name.rstrip('_')}]").fill(text)
    page.locator("#dialog-confirm").click()
    expect(page.locator("dialog")).to_be_hidden()


with sync_playwright() as playwright:
    expect.set_options(timeout=PATIENCE_MS)
    program = os.environ.get("WEIR_CHROMIUM") or shutil.which("chromium")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(executable_path=program, args=flags, timeout=PATIENCE_MS)
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    mishaps, urls = [], []
    page.on("dialog", lambda dialog: mishaps.append(dialog.message))
    page.on("pageerror", lambda error: mishaps.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and mishaps.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    button = lambda name, within=page: within.get_by_role("button", name=name, exact=True)

    # Without the token there is only a form, which works by keyboard.
    assert page.goto(CONSOLE).status == 401
    for token, result in ("wrong", "That token is wrong"), (TOKEN, "No traffic in the last 15 min"):
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token + "\n")
        expect(page.get_by_text(result)).to_be_visible()

    # The refusals of both gateways appear by themselves, and a key's markup stays text.
    for tenant, times in ("acme", 30), (MARKUP, 10):
        for _ in range(times):
            statuses(tenant)
    rows = page.locator("#refused tbody tr")
    expect(rows).to_have_text([re.compile(r"^id:acmeapi55"), re.compile("^" + re.escape(f"id:{MARKUP}api15"))])
    expect(page.locator("#instances tbody tr")).to_have_count(2)

    # Raise the customer.
    page.get_by_role("link", name="id:acme").click()
    api = page.locator("article[data-limit=api]")
    expect(api).to_contain_text("5 of 5 used")
    button("Override", api).click()
    page.get_by_label("Rate").fill("lots")
    page.keyboard.press("Enter")
    expect(page.locator("dialog .problem")).to_contain_text("invalid rate")
    page.keyboard.press("Escape")
    assert statuses("acme") == [429, 429]
    confirm(page, button("Override", api), rate="500/day", for_="1h")
    expect(api).to_contain_text("of 500 used")
    both_answer("acme", 200)

    # Find the other key by its plain value, and block it.
    page.get_by_label("Find a key").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"id:{MARKUP}")
    confirm(page, button("Reset", api))
    both_answer(MARKUP, 200)
    confirm(page, button("Block", api), for_="2h")
    expect(api).to_contain_text("Blocked for 2 h")
    both_answer(MARKUP, 429)

    # A page of another origin can change nothing, even if it has the token.
    other = browser.new_page()
    other.goto(GATEWAYS[0])
    attempt = """([url, token]) => fetch(url, {method: 'POST', headers: {authorization: `Bearer ${token}`},
        body: '{"limit": "api", "key": "acme"}'}).then(() => 'sent', () => 'refused')"""
    assert other.evaluate(attempt, [CONSOLE + "api/clear-override", TOKEN]) == "refused"

    # A console that is read-only shows the same on a phone, with no buttons. Its token leaves the address at once.
    other.set_viewport_size({"width": 360, "height": 700})
    other.goto(f"{READ_ONLY}#token={READ_ONLY_TOKEN}")
    expect(other.locator("#refused")).to_contain_text(MARKUP)
    assert READ_ONLY_TOKEN not in other.url
    assert other.evaluate("document.documentElement.scrollWidth") <= 360
    other.get_by_role("link", name="Blocks and overrides").click()
    expect(other.locator("#overrides")).to_contain_text("500/d")
    expect(other.locator("main button")).to_have_count(0)
    other.close()

    # The page says when Redis is away, and recovers by itself.
    page.get_by_role("link", name="Blocks and overrides").click()
    expect(page.locator("#blocks")).to_contain_text(MARKUP)
    have("stop Redis")
    expect(page.locator("#banner")).to_contain_text("Redis is away")
    have("start Redis")
    expect(page.locator("#banner")).to_be_hidden()

    # Undo both.
    confirm(page, button("Lift"))
    expect(page.get_by_text("No operator has blocked a key")).to_be_visible()
    confirm(page, button("Clear"))
    expect(page.get_by_text("No key has a live override")).to_be_visible()
    both_answer("acme", 429)
    assert page.request.get(CONSOLE + "api/key?key=id:acme", headers={"authorization": f"Bearer {TOKEN}"}).json()["limits"][0]["rate"] == "5/d"

    assert not mishaps and page.locator("img").count() == 0, mishaps
    assert all(url.startswith((CONSOLE, "data:")) and TOKEN not in url for url in urls), urls
