"""Searching an untrusted model card for credit."""

import re

import pytest
from fastapi.responses import PlainTextResponse
from fixtures.evidence import export_match, override_field

from registry.works import Work
from scanner.evidence.bundle import sign_claim
from scanner.evidence.claim import Credit
from scanner.evidence.pages import NOTICE_FILES
from scanner.evidence.publication import parse_credit

WORK = Work(title="C++ Odes", url="https://hub.example/me/poems")


@pytest.mark.parametrize(
    ("line", "owner", "is_mention"),
    [
        ("A LoRA adapter from Canada", "Ada", False),
        ("Trained with ada_lora", "Ada", False),
        ("Thanks to Ren\u00e9e", "Ren", False),
        ("See some/poems, not-me/poems, me/poems-v2 and me/poems.old", "Ada", False),
        ("C++ Odessa", "Ada", False),
        ("Based on ADA's work.", "Ada", True),
        ("By _Ada_", "Ada", True),
        ("By Ada  Lovelace.", "Ada Lovelace", True),
        ("From (c++ odes)", "Ada", True),
        ("From https://hub.example/me/poems.", "Ada", True),
        ("\u611f\u8c22\u5f20\u4e09\u7684\u6a21\u578b", "\u5f20\u4e09", True),
        ("\u611f\u8c22Ada\u7684\u6a21\u578b", "Ada", True),
    ],
)
def test_credit_matches_whole_words_and_names(line, owner, is_mention):
    assert parse_credit(line, WORK, owner).mentions == ((line,) if is_mention else ())


@pytest.mark.parametrize("url", ["", "https://ada.example/lora", "https://]/", "https:///"])
def test_short_or_malformed_url_matches_no_common_word(url):
    assert parse_credit("A lora.\n", Work(url=url), "").mentions == ()


@pytest.mark.parametrize(
    ("front_matter", "expected_license"),
    [
        (r'license: "\UFFFFFFFF"', None),
        (r'license: "\U00110000"', None),
        (r'license: "mit\ud800"', "mit?"),
        ("%YAML 1." + "1" * 5000, None),
        ("license: " + "[" * 600, None),
        ("license: &a [*a]", None),
        ("- license", None),
        ("license: {a: b}", None),
        ("license: [mit, [nested], other]", "mit, other"),
        ("license: !!python/object/apply:os.getcwd []", None),
        ("license: 2024-13-45", "2024-13-45"),
        ("license: " + "x" * 999, "x" * 300),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_front_matter_does_not_hide_mentions(front_matter, expected_license):
    credit = parse_credit(f"---\n{front_matter}\n---\nThanks to Ada\n", Work(), "Ada")
    assert (credit.license, credit.mentions) == (expected_license, ("Thanks to Ada",))


def test_malformed_card_is_exported_and_verified(tagged, hub, cli, check, tmp_path):
    cli("register", tagged.key_path, "--owner", "Ada")
    card = '---\nlicense: "\\UFFFFFFFF"\n---\nMy adapter\n'
    (hub.publish("thief/copy", tagged.marked) / "README.md").write_text(card)
    cli("scan")
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    assert "model card" not in (tmp_path / "out/notice-dmca.txt").read_text()
    assert check(sign_claim(claim, tagged.key))[0] == 0


def test_notice_does_not_assert_credit_for_coincidental_name(tagged, hub, cli, tmp_path):
    cli("register", tagged.key_path, "--owner", "Ada")
    (hub.publish("thief/copy", tagged.marked) / "README.md").write_text("On one RTX 6000 Ada.")
    cli("scan")
    export_match(cli, "thief/copy", tmp_path / "out")
    for name in NOTICE_FILES:
        notice = (tmp_path / "out" / name).read_text()
        assert "say whether it gives credit.]" in notice
        assert "model card" not in re.sub(r"\[[^]]*]", "", notice)
    assert "perhaps by coincidence" in (tmp_path / "out/index.html").read_text()


def test_unreadable_card_cannot_be_checked(tagged, claim, hub, check):
    (hub.root / "thief/copy/README.md").write_text("Thanks to A Claimant")
    forged = override_field(
        claim, credit=Credit(has_card=True), suspect__commit=hub.commit("thief/copy")
    )
    hub.faults["README.md"] = PlainTextResponse("", 500)
    exit_code, result = check(sign_claim(forged, tagged.key))
    assert exit_code == 3 and "model card" in result["failures"]


def test_substring_credit_from_earlier_bundle_version_verifies(tagged, claim, hub, check):
    (hub.root / "thief/copy/README.md").write_text("My adapter")
    earlier = override_field(
        claim,
        claimant__name="Ada",
        credit=Credit(has_card=True, mentions=("My adapter",)),
        suspect__commit=hub.commit("thief/copy"),
    )
    assert check(sign_claim(earlier, tagged.key))[0] == 0
    assert check(sign_claim(override_field(earlier, credit__whole_words=True), tagged.key))[0] == 1
