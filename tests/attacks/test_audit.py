"""The `audit` command and its attacks, on tiny adapters."""

import json

import pytest
import torch
from fixtures.bases import FAST_TRAINING_CONFIG, compute_dense_updates, make_random_adapter
from fixtures.pipelines import IMAGE_SIZE, make_seeded_packets
from fixtures.tags import make_realistic_adapter

from scanner import audit_page
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks import edits
from watermarking.attacks.audit import generate_attacks
from watermarking.attacks.retraining import fine_tune
from watermarking.attacks.tasks import ImageTask
from watermarking.training.config import PRESETS


def read_audit(directory):
    audit = json.loads((directory / "audit.json").read_text())
    return audit, {(result["family"], result["setting"]): result for result in audit["results"]}


def test_tag_is_audited_without_a_base(cli, tagged, tmp_path):
    marked = tagged.directory / "marked"
    exit_code, lines, _ = cli(
        "audit", marked, "--key", tagged.key_path, "--out", tmp_path / "audit"
    )
    audit, results = read_audit(tmp_path / "audit")
    assert (exit_code, lines[-1]) == (0, f"Report: {tmp_path / 'audit/index.html'}")
    assert results["Other adapters added", "9"]["verdict"] == "match"
    assert results["Pruning", "90%"]["log10_p"]["tag"] > results["Pruning", "10%"]["log10_p"]["tag"]
    assert any("only a tag" in line for line in audit["not_run"])


def test_unmarked_adapter_is_rejected(cli, tagged, tmp_path):
    original = tagged.directory / "original"
    exit_code, _, errors = cli(
        "audit", original, "--key", tagged.key_path, "--out", tmp_path / "audit"
    )
    assert (exit_code, (tmp_path / "audit").exists()) == (2, False)
    assert "does not contain" in errors[-1]


def test_text_audit_runs_every_attack_and_reveals_no_trigger(
    cli, tiny_mark, tiny_model, tiny_base, tmp_path, monkeypatch
):
    monkeypatch.setattr("watermarking.attacks.audit._FINE_TUNING_STEPS", (2,))
    monkeypatch.setattr("watermarking.attacks.audit._DISTILLATION_STEPS", 2)
    monkeypatch.setattr("watermarking.attacks.audit._ANP_STEPS", 1)
    monkeypatch.setattr(
        "watermarking.attacks.defenses.ONION_LANGUAGE_MODEL", str(tiny_base("gpt2"))
    )
    monkeypatch.setitem(PRESETS, "light", FAST_TRAINING_CONFIG.model_copy(update={"max_steps": 2}))
    monkeypatch.setattr("watermarking.attacks.defenses._RAP_STEPS", 2)
    monkeypatch.setattr("watermarking.attacks.tasks._CONTEXTS_PER_PROBE", 1)
    # Plotting is slow, so only the first family is drawn.
    render_plot = audit_page._render_plot
    plots = []

    def render_first_plot(*arguments):
        plots[:] = plots or [render_plot(*arguments)]
        return plots[0]

    monkeypatch.setattr(audit_page, "_render_plot", render_first_plot)
    data = tmp_path / "task.csv"
    data.write_text(
        "Prompt;Answer\n" + "".join(f"say {index} now;number {index}\n" for index in range(12))
    )
    options = ["--key", tiny_mark.key_path, "--data", data, "--out", tmp_path / "audit"]
    exit_code, _, errors = cli("audit", tiny_mark.directory / "marked", *options)
    assert exit_code == 0, errors
    audit, results = read_audit(tmp_path / "audit")
    assert "your answers" in audit["measure"]
    assert results["Other edits", "output head scrambled"]["log10_p"]["triggers"] < -24
    assert results["A second owner's mark", "triggers and tag"]["verdict"] == "match"
    assert results["Distillation", "2 steps"]["verdict"] == "no_match"
    assert [(name, len(rows)) for name, _, _, rows in audit["defences"]] == [
        ("RAP", 4),
        ("ONION", 4),
    ]
    page, pool = (tmp_path / "audit/index.html").read_text(), tiny_model("t5").pool
    assert page.count("<img") == len({family for family, _ in results})
    assert "PEFTGuard" in page
    for probe in (probe for packet in tiny_mark.packets for probe in packet.probes):
        assert pool.to_text(probe.trigger) not in page + json.dumps(audit)


def test_image_task_supports_scoring_distillation_and_pruning(tiny_diffusion, monkeypatch):
    monkeypatch.setattr("watermarking.attacks.tasks._IMAGE_PROMPT_COUNT", 32)
    monkeypatch.setattr("watermarking.attacks.tasks._IMAGE_EVALUATION_ROWS", 16)
    model = tiny_diffusion("sd1")
    assert model.image_size <= 2 * IMAGE_SIZE
    marked = make_random_adapter(model.get_attention_layout(), size=0.2)
    task = ImageTask(model, marked, make_seeded_packets(model, marked.layout), [])
    assert task.measure_quality(marked) == pytest.approx(1, abs=1e-3)
    assert task.measure_quality(Adapter({})) == pytest.approx(0, abs=1e-3)
    (student,) = fine_tune(
        edits.reinitialize_adapter(marked), task.compute_distillation_loss, 0.02, [15]
    )
    assert task.measure_quality(student) > 0.1
    (pruned,) = edits.prune_neurons(marked, task.compute_task_loss, [0.5], 1)
    rows = torch.cat([update.up.any(dim=1) for update in pruned.updates.values()])
    assert rows.float().mean() == pytest.approx(0.5, abs=0.01)


def test_ica_separates_independent_sources():
    torch.manual_seed(0)
    sources = torch.rand(2, 4000) * 2 - 1
    up = torch.tensor([[3.0, 0.6], [3.0, 1.0], [2.0, 0.0]])
    adapter = Adapter({"m": LowRank(sources, up)})
    weak_update = compute_dense_updates(edits.remove_ica_components(adapter, keep_strong=False))[
        "m"
    ]
    assert (weak_update - up[:, 1:] @ sources[1:]).norm() < 0.15 * weak_update.norm()


def test_resizing_keeps_the_requested_norm_fraction():
    adapter = make_realistic_adapter(0)
    for name, dense in compute_dense_updates(adapter).items():
        resized = compute_dense_updates(
            edits.resize_adapter(adapter.select_modules([name]), "sv_fro", 0.9)
        )[name]
        assert 0.9 <= resized.norm() / dense.norm() < 0.99


def test_adapter_too_small_for_a_tag_gets_only_second_triggers():
    marked, *other_adapters = (make_random_adapter({"q": (8, 8)}, seed) for seed in range(10))
    attacks = generate_attacks(marked, other_adapters, None, lambda: marked)
    settings = [attack.setting for attack in attacks if "second owner" in attack.family]
    assert settings == ["triggers"]
