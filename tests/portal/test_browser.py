"""An owner's complete workflow, in a real browser with a mobile viewport."""

import shutil
import zipfile

import pytest
from fixtures.evidence import MARKUP, WEIGHTS_FILE, list_matches, list_secrets
from playwright.sync_api import expect, sync_playwright

VIEWPORT_WIDTH = 360
PATH_WITH_MARKUP = "<img src=x onerror=alert(1)>.safetensors"


@pytest.fixture
def page():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 740})


def test_owner_registers_key_exports_match_and_deletes_key(
    tagged, hub, start_portal, cli, check, page, home
):
    url = start_portal().url
    request_urls = []
    page_sources = []
    page.on("request", lambda request: request_urls.append(request.url))

    def click_and_check_page(name, role="button"):
        with page.expect_navigation():
            page.get_by_role(role, name=name).first.click()
        assert page.locator("script, img").count() == 0
        assert page.locator("html").bounding_box()["width"] <= VIEWPORT_WIDTH
        assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH, page.url
        page_sources.append(page.content())

    page.goto(url)
    page.get_by_label("Token").fill(cli("token", "issue", MARKUP)[1][0])
    click_and_check_page("Sign in")
    click_and_check_page("Register a key", "link")
    page.get_by_label("Key file").set_input_files(tagged.key_path)
    page.get_by_label("Title").fill(MARKUP)
    page.get_by_label("licensees").fill("me\nfriend/licensed")
    click_and_check_page("Register")
    expect(page.get_by_label("licensees")).to_have_value("friend/licensed\nme\n")

    repo = hub.publish("thief/copy", tagged.marked)
    (repo / WEIGHTS_FILE).rename(repo / PATH_WITH_MARKUP)
    (repo / "README.md").write_text(f"From {MARKUP}")
    cli("scan")
    click_and_check_page("Matches", "link")
    click_and_check_page("thief/copy", "link")
    expect(page.locator("main")).to_contain_text(PATH_WITH_MARKUP)
    click_and_check_page("Export evidence", "link")
    page.get_by_label("discloses a packet").check()
    click_and_check_page("Disclose a packet and export")
    with page.expect_download(timeout=120_000) as download:
        page.get_by_role("link", name="Download all").click(timeout=120_000)
    with zipfile.ZipFile(download.value.path()) as archive:
        assert len(archive.namelist()) == 4
        assert check(archive.read("evidence.json"))[0] == 0

    click_and_check_page("Evidence page", "link")
    assert f"From {MARKUP}" in page.inner_text("body")
    page.go_back()
    click_and_check_page("Draft DMCA notice", "link")
    assert "12. Signature" in page.inner_text("body")
    page.go_back()
    click_and_check_page("Mark reported")
    assert list_matches(cli)["thief/copy"]["status"] == "reported"
    assert all(request_url.startswith((url, "data:")) for request_url in request_urls)
    assert not [secret for secret in list_secrets(tagged.key) if secret in str(page_sources)]

    click_and_check_page("Keys", "link")
    click_and_check_page(MARKUP, "link")
    page.get_by_label("Stop scanning").check()
    click_and_check_page("Delete")
    assert not list_matches(cli) and not list((home / "exports").iterdir())
