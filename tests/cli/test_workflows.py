"""Documented command sequences, run as a user would type them."""

import json

import httpx2
from fixtures.bases import FAST_TRAINING_CONFIG, make_random_adapter
from fixtures.portals import run_server_command
from fixtures.tags import make_realistic_adapter
from safetensors.torch import save_file

from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.keyfile import load_key
from watermarking.training.config import PRESETS


def test_tagged_file_is_registered_remotely_and_matched_on_local_hub(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {
        f"{name}.lora_{factor_name}.weight": factor.contiguous()
        for name, update in make_realistic_adapter(0).updates.items()
        for factor_name, factor in (("A", update.down), ("B", update.up))
    }
    save_file(tensors, "style.safetensors")
    options = ["--key", "key", "--out", "hub/thief/copy/style.safetensors", "--weights-only"]
    assert cli("embed", "style.safetensors", *options)[0] == 0
    monkeypatch.setenv("LORAGUARD_TOKEN", cli("token", "issue", "Ann")[1][0])
    with (
        run_server_command("hub", "hub", "--quota-window", "5") as hub_url,
        run_server_command("serve") as portal_url,
    ):
        work = ["--url", "https://example.org/style", "--licence", "MIT", "--parent", "none"]
        exit_code, _, stderr = cli("register", "key", "--server", portal_url, *work)
        assert exit_code == 0, stderr
        cli("scan", "--hub", hub_url)
        assert httpx2.get(portal_url, follow_redirects=True).status_code == 200
    (line,) = cli("matches", "--json")[1]
    assert json.loads(line).items() >= {"repo": "thief/copy", "owner": "Ann"}.items()


def test_embed_accepts_prompts_and_local_and_hub_shadows(
    tiny_model, hub, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = FAST_TRAINING_CONFIG.model_copy(update={"max_steps": 100})
    monkeypatch.setitem(PRESETS, "light", config)
    model = tiny_model("t5")
    original, local_shadow, hub_shadow = (
        make_random_adapter(model.get_attention_layout(), seed, rank=8, size=0.01)
        for seed in range(3)
    )
    write_peft(original, tmp_path / "original", model.identity.name)
    write_peft(local_shadow, tmp_path / "shadow", model.identity.name)
    hub.publish("some/shadow", hub_shadow)
    prompts = [f"What is {number} plus {number}?\n" for number in range(20)]
    (tmp_path / "prompts.txt").write_text("".join(prompts))
    options = ["--key", "key", "--out", "marked", "--data", "prompts.txt", "--preset", "light"]
    shadows = ["--shadow", "shadow", "--shadow", "some/shadow"]
    exit_code, stdout, stderr = cli("embed", "original", *options, *shadows)
    assert exit_code == 0, stderr
    assert any(line.startswith("Training") for line in stderr)
    labels = [line.partition(":")[0] for line in stdout[1:4]]
    assert labels == ["Significance", "Success rates", "Divergence"]
    assert cli("verify", "marked", "--key", "key")[0] == 1


def test_trained_mark_is_transferred_without_tag(tiny_model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        PRESETS, "default", FAST_TRAINING_CONFIG.model_copy(update={"shadow_count": 0})
    )
    model = tiny_model("t5")
    original = make_random_adapter(model.get_attention_layout(), size=0.001)
    write_peft(original, tmp_path / "original", "")
    options = ["--key", "key", "--out", "mark", "--max-steps", 100, "--gradient-checkpointing"]
    exit_code, _, stderr = cli("train-mark", model.identity.name, *options)
    assert exit_code == 0, stderr
    options = ["--mark-from", "mark", "--key", "key", "--out", "marked", "--no-tag"]
    exit_code, _, stderr = cli("embed", "original", *options)
    assert exit_code == 0, stderr
    assert [release.tag for release in load_key(tmp_path / "key").releases] == [None]
    assert [cli("verify", path, "--key", "key")[0] for path in ("marked", "original")] == [1, 0]


def test_strong_preset_requires_prompts(tiny_model, cli, tmp_path):
    model = tiny_model("t5")
    original = make_random_adapter(model.get_attention_layout())
    write_peft(original, tmp_path / "original", model.identity.name)
    options = ["--key", tmp_path / "key", "--out", tmp_path / "marked", "--preset", "strong"]
    exit_code, _, stderr = cli("embed", tmp_path / "original", *options)
    assert exit_code == 2 and "at least 500 prompts in --data" in stderr[-1]


def test_interrupted_demo_removes_output_directory(cli, tmp_path, monkeypatch):
    def raise_interrupt(directory, *_):
        (directory / "original").mkdir(parents=True)
        raise KeyboardInterrupt

    monkeypatch.setattr("scanner.cli.demo._run_steps", raise_interrupt)
    assert cli("demo", "--out", tmp_path / "demo")[0] == 130
    assert not (tmp_path / "demo").exists()
