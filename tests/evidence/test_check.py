"""`check` on valid bundles, and on bundles that have been modified."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.responses import PlainTextResponse
from fixtures.evidence import (
    WEIGHTS_FILE,
    create_signed_bundle,
    export_match,
    make_weak_copy,
    measure_tag,
    override_field,
)
from fixtures.tags import make_realistic_adapter

from scanner.evidence.bundle import read_claim, sign_claim
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.carriers import Carrier, PacketCarriers
from watermarking.keys.key import Key
from watermarking.keys.packets import compute_commitment


def test_tag_bundle_verifies_from_hub_or_stored_copy(tagged, hub, cli, check, tmp_path):
    cli("register", tagged.key_path, "--owner", "An Owner")
    hub.publish("thief/copy", -tagged.marked)
    cli("scan")
    claim = export_match(cli, "thief/copy", tmp_path / "out", "--with-suspect")
    bundle = (tmp_path / "out/evidence.json").read_bytes()
    stored_copy = tmp_path / "out/suspect"
    for options in ([], ["--suspect", stored_copy]):
        exit_code, result = check(bundle, *options)
        assert (exit_code, result["result"], result["operation"]) == (0, "conclusive", "negation")
        assert result["log10_p"] == pytest.approx(claim.log10_p)
    assert cli("check", tmp_path / "out/evidence.json")[1][-1].startswith("CONCLUSIVE: thief/copy")

    shutil.rmtree(hub.root / "thief")
    assert check(bundle, "--suspect", stored_copy)[0] == 3
    assert check(bundle, "--suspect", stored_copy, "--file-only")[0] == 0


def test_evidence_modules_import_neither_transformers_nor_diffusers():
    program = (
        "import sys, scanner.evidence.export, scanner.evidence.verification.checker;"
        "print([name for name in ('transformers', 'diffusers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], timeout=120).strip() == b"[]"


def test_trigger_bundle_verifies_with_or_without_tag(
    few_decoys, text_mark, hub, cli, check, tmp_path
):
    cli("register", text_mark.key_path, "--owner", "An Owner")
    hub.publish("thief/copy", text_mark.marked)
    cli("scan")
    full_claim = export_match(cli, "thief/copy", tmp_path / "full")
    triggers_claim = export_match(cli, "thief/copy", tmp_path / "triggers", "--triggers-only")
    assert full_claim.tag and not triggers_claim.tag
    assert triggers_claim.disclosed_packet.tag == full_claim.disclosed_packet.tag.binding
    assert max(triggers_claim.triggers.decoys) < 5
    base_option = ["--base", text_mark.base]

    exit_code, result = check(sign_claim(triggers_claim, text_mark.key), *base_option)
    assert exit_code == 0 and result["log10_p"] == pytest.approx(triggers_claim.log10_p)
    exit_code, result = check(sign_claim(triggers_claim, text_mark.key))
    assert (exit_code, result["result"]) == (3, "could_not_check")
    assert "--base" in result["failures"]
    exit_code, result = check(sign_claim(full_claim, text_mark.key), "--tag-only")
    assert exit_code == 0 and result["log10_p"] == pytest.approx(full_claim.tag.log10_p)

    first, *rest = triggers_claim.triggers.probes
    top_ranked = [override_field(probe, subtracted__ranks=(1,) * 4) for probe in (first, *rest)]
    for change in [
        {"triggers__log10_p": 2 * triggers_claim.log10_p},
        {"triggers__operation": "negation"},
        {"triggers__scale": 0.77},
        {"triggers__probes": (override_field(first, target="some other four words"), *rest)},
        {"triggers__probes": tuple(top_ranked)},
    ]:
        bundle = sign_claim(override_field(triggers_claim, **change), text_mark.key)
        assert check(bundle, *base_option)[0] == 1, change


def test_unsigned_change_invalidates_signature(tagged, claim, check):
    exit_code, result = check(sign_claim(claim, tagged.key).replace(b"thief/copy", b"someone/else"))
    assert (exit_code, result["result"]) == (1, "false") and "signature" in result["failures"]


def test_signed_change_to_verifiable_field_is_false(tagged, claim, check):
    first, *rest = claim.disclosed_packet.tag.carriers
    flipped = Carrier.from_rows(first.module, -first.decode_right_rows(), first.decode_left_rows())
    for change, expected_message in [
        ({"disclosed_packet__seed": "0" * 64}, "not one of the release's"),
        (
            {"disclosed_packet__tag": PacketCarriers(carriers=(flipped, *rest))},
            "not one of the release's",
        ),
        ({"disclosed_packet__root": "0" * 64}, "not bound to the claimant"),
        ({"release__commitment": "0" * 64}, "do not give the commitment"),
        ({"suspect__weights_sha256": "0" * 64}, "does not have the hashes"),
        ({"suspect__config_sha256": None}, "does not have the hashes"),
        ({"suspect__commit": "refs/pr/1"}, "names no commit"),
        ({"tag__log10_p": 2 * claim.log10_p}, "log10_p is"),
        ({"tag__z": claim.tag.z / 2}, "z is"),
        ({"tag__operation": "addition"}, "does not show addition"),
        ({"tag__view": "unknown"}, "no trial"),
        ({"tag__sign_count": 1}, "sign count"),
        ({"tag__decoys": (0.0,) * 50}, "decoy"),
    ]:
        exit_code, result = check(sign_claim(override_field(claim, **change), tagged.key))
        assert exit_code == 1 and expected_message in result["failures"], change


def test_hash_mismatch_is_false_for_local_and_published_file(tagged, claim, hub, check, tmp_path):
    write_peft(tagged.marked, tmp_path / "other", "a/base")
    exit_code, result = check(sign_claim(claim, tagged.key), "--suspect", tmp_path / "other")
    assert exit_code == 1 and "the file given" in result["failures"]

    hub.publish("good/one", make_realistic_adapter(1))
    innocent = read_claim(create_signed_bundle(tagged.key, hub, "good/one", tag=claim.tag))
    forged = override_field(
        claim, suspect__repo="good/one", suspect__commit=innocent.suspect.commit
    )
    exit_code, result = check(
        sign_claim(forged, tagged.key), "--suspect", hub.root / "thief/copy" / WEIGHTS_FILE
    )
    assert exit_code == 1 and "the file at that commit" in result["failures"]


def test_commit_in_branch_or_tag_history_verifies(tagged, claim, hub, check):
    bundle = sign_claim(claim, tagged.key)
    hub.commit("thief/copy")
    (hub.root / "thief/copy/README.md").write_text("A later commit")
    exit_code, result = check(bundle)
    assert exit_code == 0 and "in the history of refs/heads/main" in str(result["steps"])
    hub.create_ref("thief/copy", "refs/tags/v1", claim.suspect.commit)
    hub.squash("thief/copy")
    assert check(bundle)[0] == 0
    hub.faults["/refs"] = PlainTextResponse("", 500)
    assert check(bundle)[0] == 3


def test_commit_only_in_pull_request_is_false(tagged, claim, hub, check):
    hub.publish("good/one", make_realistic_adapter(1))
    hub.commit("good/one")
    directory = hub.publish("good/one/.refs/pr/1", -tagged.marked)
    first_commit = hub.commit("good/one", "refs/pr/1")
    (directory / "README.md").write_text("A later commit")
    for commit in (first_commit, hub.commit("good/one", "refs/pr/1")):
        forged = override_field(claim, suspect__repo="good/one", suspect__commit=commit)
        for options in ([], ["--suspect", hub.root / "thief/copy"]):
            exit_code, result = check(sign_claim(forged, tagged.key), *options)
            assert exit_code == 1 and "pull request" in result["failures"]


@pytest.mark.parametrize("has_pull_request", [False, True])
def test_squashed_history_cannot_be_checked(tagged, claim, hub, check, has_pull_request):
    hub.commit("thief/copy")
    if has_pull_request:
        hub.publish("thief/copy/.refs/pr/1", make_realistic_adapter(1))
        hub.commit("thief/copy", "refs/pr/1")
    hub.squash("thief/copy")
    exit_code, result = check(sign_claim(claim, tagged.key))
    assert (exit_code, result["result"]) == (3, "could_not_check")
    assert "squashed" in result["failures"]


def test_redirected_repo_id_cannot_be_checked(tagged, claim, hub, check):
    hub.set_metadata("good/one", renamed_to="thief/copy")
    exit_code, result = check(
        sign_claim(override_field(claim, suspect__repo="good/one"), tagged.key)
    )
    assert exit_code == 3 and "only redirects to thief/copy" in result["failures"]


def test_check_prints_claimant_repo_and_commit(tagged, claim, cli, check, tmp_path):
    expected = {"claimant": "A Claimant", "repo": "thief/copy", "commit": claim.suspect.commit}
    _, result = check(sign_claim(claim, tagged.key))
    assert expected.items() <= result.items()
    assert any("claimant's name" in statement for statement in result["unverified"])
    (tmp_path / "evidence.json").write_bytes(sign_claim(claim, tagged.key))
    lines = [line.split(None, 1) for line in cli("check", tmp_path)[1]]
    for name, value in expected.items():
        assert [f"{name.capitalize()}:", value] in lines


def test_other_hub_requires_hub_option(tagged, claim, hub, check):
    other_hub = hub.url.replace("127.0.0.1", "localhost")
    bundle = sign_claim(override_field(claim, suspect__hub=other_hub), tagged.key)
    exit_code, result = check(bundle)
    assert exit_code == 3 and "--hub" in result["failures"] and not hub.requests
    assert check(bundle, "--hub", other_hub)[0] == 0


def test_disclosed_packet_cannot_be_replayed_with_other_key(claim, check):
    replayer = Key.generate()
    renamed = override_field(claim, claimant__public_key=replayer.public_key)
    assert check(sign_claim(renamed, replayer))[0] == 1
    commitment = compute_commitment(claim.release.packet_hashes, replayer.public_key)
    recommitted = override_field(renamed, release__commitment=commitment)
    assert check(sign_claim(recommitted, replayer))[0] == 1
    exit_code, result = check(
        sign_claim(override_field(recommitted, disclosed_packet__root=None), replayer)
    )
    assert (exit_code, result["result"]) == (4, "not_conclusive")
    assert "not bound" in result["failures"]


def test_packet_disclosed_before_file_was_seen_is_not_conclusive(tagged, claim, check):
    disclosed_early = override_field(
        claim, disclosed_packet__disclosed_at=claim.suspect.first_seen_at
    )
    exit_code, result = check(sign_claim(disclosed_early, tagged.key))
    assert exit_code == 4 and "planted" in result["failures"]


def test_weak_match_is_not_conclusive(tagged, hub, check):
    weak_copy = make_weak_copy(tagged)
    hub.publish("thief/weak", weak_copy)
    result = measure_tag(weak_copy, tagged.packets[0])
    exit_code, result = check(create_signed_bundle(tagged.key, hub, "thief/weak", tag=result))
    assert (exit_code, result["result"]) == (4, "not_conclusive")


@pytest.mark.parametrize(
    ("bundle", "expected"),
    [(b"", 1), (b"[" * 10**5, 1), (b"\xff\xfe", 1), (json.dumps({"version": 99}).encode(), 3)],
    ids=["empty", "nested", "binary", "newer"],
)
def test_malformed_or_newer_bundle_exit_code(check, bundle, expected):
    assert check(bundle)[0] == expected


def test_version1_bundle_signature_verifies(check):
    stored = Path(__file__).parents[1] / "formats/version1/evidence.json"
    _, result = check(stored.read_bytes(), "--file-only", "--suspect", stored)
    assert [step["state"] for step in result["steps"][:2]] == ["ok", "weak"]
