"""Evidence for text triggers: what its bundle and its page contain."""

import json
import shutil

import pytest
from fixtures.evidence import MARKUP, export_match
from playwright.sync_api import sync_playwright

from scanner.evidence.bundle import read_claim
from scanner.evidence.errors import EvidenceError
from scanner.evidence.pages import render_page
from scanner.evidence.planning import select_packet
from scanner.evidence.results import WITHHELD
from scanner.evidence.triggers.text import observe_triggers
from watermarking.results.trials import DetectionResult, Trial
from watermarking.triggers.text.detection import run_trigger_test


@pytest.fixture
def bundle(demo):
    return (demo.directory / "evidence/evidence.json").read_bytes()


def test_export_discloses_only_one_packet(demo, demo_model, bundle):
    claim = read_claim(bundle)
    page = (demo.directory / "evidence/index.html").read_text()
    assert page == render_page(claim)
    assert claim.is_conclusive and claim.release.commitment == demo.key.releases[0].commitment
    exported = page + bundle.decode()
    assert demo.key.secret not in exported
    for packet in demo.packets:
        texts = [
            demo_model.pool.to_text(words)
            for probe in packet.probes
            for words in (probe.trigger, probe.target)
        ]
        presence = {text in exported for text in (*texts, packet.seed.hex())}
        assert presence == {packet.index == claim.disclosed_packet.index}


def test_output_words_from_secret_packet_are_withheld(few_decoys, demo, demo_model, monkeypatch):
    packet = demo.packets[0]
    secret = demo.packets[1].probes[0].target[:2]
    detection = run_trigger_test(demo_model, demo.marked, [packet])
    tokens = demo_model.pool.to_tokens([packet.probes[0].target[0], *secret])
    monkeypatch.setattr(demo_model, "generate", lambda prompts, *_: [tokens] * len(prompts))
    result = observe_triggers(demo_model, demo.marked, packet, detection)
    words = result.probes[0].added.output.split()
    disclosed_words = {
        index for probe in packet.probes for index in (*probe.trigger, *probe.target)
    }
    assert words == [
        demo_model.pool.words[index] if index in disclosed_words else WITHHELD
        for index in (packet.probes[0].target[0], *secret)
    ]


def test_earlier_files_reuse_packet_and_later_files_need_another(
    few_decoys, registered, hub, cli, tmp_path
):
    hub.publish("thief/one", registered.marked)
    hub.publish("thief/two", -registered.marked)
    cli("scan")
    shutil.rmtree(hub.root / "thief")
    first = export_match(cli, "thief/one", tmp_path / "1", "--removed")
    second = export_match(cli, "thief/two", tmp_path / "2", "--removed")
    assert first.disclosed_packet.index == second.disclosed_packet.index
    assert second.triggers.operation == "negation"
    for probe in second.triggers.probes:
        observation = probe.added if probe.polarity == "yin" else probe.subtracted
        assert max(observation.ranks) < 100 and probe.base_output != probe.target

    hub.publish("thief/three", registered.marked * 0.9)
    cli("scan")
    third = export_match(cli, "thief/three", tmp_path / "3")
    assert third.disclosed_packet.index != first.disclosed_packet.index


def test_select_packet_rejects_inconclusive_match_by_default():
    surprisals = {0: 70, 1: 80, 2: 16, 3: 16}
    trial = Trial(
        operation="addition", score="plain", scale=1, modules="all", packet_sums=surprisals
    )
    arguments = [DetectionResult(trials=(trial,))], frozenset(surprisals), frozenset()
    with pytest.raises(EvidenceError, match="No packet was disclosed"):
        select_packet(*arguments, allow_inconclusive=False)
    assert select_packet(*arguments, allow_inconclusive=True) == 1


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_page_loads_no_resources_and_escapes_markup(bundle, tmp_path):
    fields = json.loads(bundle)["claim"]
    fields["claimant"]["name"] = fields["suspect"]["path"] = MARKUP
    fields["triggers"]["probes"][0]["base_output"] = MARKUP
    claim = type(read_claim(bundle)).model_validate(fields)
    (tmp_path / "index.html").write_text(render_page(claim), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 360, "height": 740})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "index.html").as_uri())
        text = page.inner_text("body")
        assert requests == [page.url]
        assert page.locator("script, img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert text.count(MARKUP) == 4
    for expected_text in (
        "thief/merged",
        "addition",
        claim.suspect.commit,
        claim.suspect.weights_sha256,
    ):
        assert expected_text in text
