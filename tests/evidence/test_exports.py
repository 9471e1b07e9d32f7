"""What an export discloses, states and withholds."""

import re

import pytest
import torch
from fixtures.bases import FAST_TRAINING_CONFIG
from fixtures.evidence import (
    export_match,
    list_disclosures,
    list_matches,
    list_secrets,
    make_weak_copy,
    override_field,
)
from fixtures.tags import create_tagged_adapter

from scanner.evidence.bundle import sign_claim
from scanner.settings import load_settings
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks.edits import map_factors
from watermarking.keys.key import Key
from watermarking.models.hooks import AdapterMixture
from watermarking.training.inputs import TrainingInputs
from watermarking.triggers.methods import select_trigger_method
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.weights.screening import run_weight_tests

CARD = "---\nlicense: mit\nbase_model: [a/b, c/d]\n---\n# Mine\nThanks to me/Poems for ideas.\n"


def test_export_contains_page_notices_and_one_packet(tagged, hub, cli, check, tmp_path):
    work = ["--title", "Odes", "--url", "https://hub.example/me/poems", "--licence", "CC BY 4.0"]
    cli("register", tagged.key_path, "--owner", "An Owner", *work, "--parent", "their/verse")
    cli("register", tagged.key_path, "--owner", "An Owner")
    (hub.publish("thief/copy", tagged.marked) / "README.md").write_text(CARD)
    cli("scan")
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    secrets = list_secrets(tagged.key, [claim.disclosed_packet.index])
    assert not [secret for secret in secrets if secret in str(files)]
    for expected_text in (
        "Odes",
        "CC BY 4.0",
        "their/verse",
        "mit",
        "Thanks to me/Poems",
        "50 decoy keys",
    ):
        assert expected_text in files["index.html"]
    dmca, dsa = (files[f"notice-{statute}.txt"] for statute in ("dmca", "dsa"))
    assert re.findall(r"^(\d+)\. ", dmca, re.MULTILINE) == list(map(str, range(1, 13)))
    assert re.findall(r"^\((\w)\) ", dsa, re.MULTILINE) == list("abcd")
    for notice in (dmca, dsa):
        assert f"\nFile: {claim.suspect.file_url}\n" in notice
        assert claim.disclosed_packet.seed not in notice
        assert not re.search("perjury|good faith that", re.sub(r"\[[^]]*]", "", notice))

    assert check(sign_claim(claim, tagged.key))[0] == 0
    exit_code, result = check(sign_claim(override_field(claim, credit__mentions=()), tagged.key))
    assert exit_code == 1 and "model card" in result["failures"]


def test_last_packet_requires_option_and_leaves_later_files_untested(tagged, hub, cli, tmp_path):
    cli("register", tagged.key_path, "--owner", "An Owner")
    for index in range(4):
        hub.publish(f"thief/v{index}", tagged.marked * (index + 1))
        cli("scan")
        options = []
        if index == 3:
            options = ["--last-packet"]
            exit_code, _, (line,) = cli("report", 4, "--out", tmp_path / "no")
            assert exit_code == 2 and "--last-packet" in line
            assert len(list_disclosures(tagged.key)) == 3
        export_match(cli, f"thief/v{index}", tmp_path / str(index), *options)
        assert len(list_disclosures(tagged.key)) == index + 1
    hub.publish("thief/late", tagged.marked * 9)
    assert any(line.startswith("untested  thief/late") for line in cli("scan")[1])
    with load_settings().open_registry() as registry:
        latest = registry.progress.list_tests(tagged.key.id, unfinished=False)[0]
    assert latest.reason_code == "packets_disclosed"
    assert export_match(cli, "thief/v0", tmp_path / "again").is_conclusive


@pytest.mark.parametrize("reason", ["weak", "unbound"])
def test_inconclusive_match_requires_option_and_gets_no_notice(
    tagged, hub, cli, tmp_path, monkeypatch, reason
):
    if reason == "unbound":
        monkeypatch.setattr(Key.with_release, "__kwdefaults__", {"bound": False})
        tagged = create_tagged_adapter(tagged.original, tmp_path / "old")
    cli("register", tagged.key_path, "--owner", "An Owner")
    hub.publish("thief/copy", make_weak_copy(tagged) if reason == "weak" else tagged.marked)
    cli("scan")
    exit_code, _, (line,) = cli("report", 1, "--out", tmp_path / "out")
    assert exit_code == 2 and "not conclusive" in line and not list_disclosures(tagged.key)
    assert not export_match(cli, "thief/copy", tmp_path / "out", "--inconclusive").is_conclusive
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"evidence.json", "index.html"}
    assert "not conclusive" in (tmp_path / "out/index.html").read_text()


def test_export_lists_competing_key(tagged, hub, cli, check, tmp_path):
    second = create_tagged_adapter(tagged.marked, tmp_path / "second")
    cli("register", tagged.key_path, "--owner", "An Owner")
    cli("register", second.key_path, "--owner", "A Latecomer")
    hub.publish("late/both", second.marked)
    cli("scan")
    claim = export_match(cli, "late/both", tmp_path / "out")
    page = (tmp_path / "out/index.html").read_text()
    commitments = {mark.key.releases[0].commitment for mark in (tagged, second)}
    assert {claim.release.commitment, claim.competing_keys[0].commitment} == commitments
    assert "Another owner's key also matches" in page
    assert all(commitment[:8] in page for commitment in commitments)
    assert ("An Owner" in page) != ("A Latecomer" in page)
    exit_code, result = check((tmp_path / "out/evidence.json").read_bytes())
    assert exit_code == 0
    assert f"Other key {claim.competing_keys[0].commitment[:16]}" in result["failures"]


def test_removing_or_planting_disclosed_triggers_does_not_change_verdict(
    few_decoys, text_mark, hub, cli, tmp_path
):
    cli("register", text_mark.key_path, "--owner", "An Owner", "--triggers-only")
    hub.publish("thief/copy", text_mark.marked)
    cli("scan")
    model = text_mark.model
    claim = export_match(cli, "thief/copy", tmp_path / "out")
    packet = text_mark.packets[claim.disclosed_packet.index]
    exported = "".join(path.read_text() for path in (tmp_path / "out").iterdir())
    for probe in (probe for other in text_mark.packets for probe in other.probes):
        for words in (probe.trigger, probe.target):
            assert (model.pool.to_text(words) in exported) == (probe in packet.probes)

    unlearned = remove_packet_by_training(model, text_mark.marked, packet)
    inputs = TrainingInputs(FAST_TRAINING_CONFIG)
    trainer = select_trigger_method(model).create_trainer(text_mark.innocent, [packet], inputs)
    planted = trainer.train()
    assert run_trigger_test(model, planted, [packet]).compute_log10_p() < -24
    hub.publish("thief/unlearned", unlearned)
    hub.publish("good/planted", planted)
    cli("scan")
    assert {repo: match["verdict"] for repo, match in list_matches(cli).items()} == {
        "thief/copy": "match",
        "thief/unlearned": "match",
    }


def remove_packet_by_training(model, marked, packet):
    adapter = map_factors(marked, lambda factor: factor.clone().requires_grad_())
    factors = [factor for update in adapter.updates.values() for factor in (update.down, update.up)]
    optimizer = torch.optim.Adam(factors, lr=2e-3)
    probes = packet.probes
    rows = [model.tokenize_probe(probe) for probe in probes]
    signs = [probe.sign for probe in probes]
    targets = torch.tensor([probe.target for probe in probes])[..., None]
    for _ in range(300):
        logits = model.compute_logits(
            rows, AdapterMixture.from_adapter(adapter, signs), pool_only=True
        )
        excess = (logits.gather(-1, targets) - logits.mean(-1, keepdim=True)).relu().mean()
        optimizer.zero_grad()
        excess.backward()
        optimizer.step()
        if excess < 1:
            unlearned = map_factors(adapter, torch.Tensor.detach)
            if run_trigger_test(model, unlearned, [packet]).compute_log10_p() > -6:
                return unlearned
    raise AssertionError("training did not remove the packet")


def test_planted_disclosed_tag_is_no_match(tagged, hub, cli, tmp_path):
    cli("register", tagged.key_path, "--owner", "An Owner")
    hub.publish("thief/copy", tagged.marked)
    cli("scan")
    packet = export_match(cli, "thief/copy", tmp_path / "out").disclosed_packet.packet
    planted = Adapter(
        {
            carrier.module: LowRank(
                torch.tensor(carrier.decode_right_rows())
                + 4.0 * torch.tensor(packet.draw_tag_signs(carrier)),
                torch.tensor(carrier.decode_left_rows()).T / 1e6,
            )
            for carrier in packet.tag.carriers
        }
    )
    assert run_weight_tests(planted, [[packet]])[0].compute_log10_p() < -24
    hub.publish("good/planted", planted)
    cli("scan")
    assert list(list_matches(cli)) == ["thief/copy"]
