"""Tags and unmarked adapters through the commands, with no base model anywhere."""

import json
import math
import shlex
import shutil
import time

import pytest
import torch
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fixtures.dialects import save_tensors, write_gguf, write_kohya
from fixtures.scans import run_scan
from fixtures.tags import LAYOUT, create_tagged_adapter, make_realistic_adapter

from scanner.evidence.bundle import read_claim
from scanner.settings import load_settings
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.key import Key

LARGE_LAYOUT = {
    f"transformer.transformer_blocks.{layer}.attn.to_{projection}": (1024, 1024)
    for layer in range(110)
    for projection in "qv"
}


@pytest.fixture
def seeded_vault(home):
    """Fix the vault key, from which the choice of sampled modules derives."""
    home.mkdir()
    (home / "vault.key").write_text("11" * 32)


def get_matches_by_repo(cli):
    return {row["repo"]: row for row in map(json.loads, cli("matches", "--json")[1])}


@pytest.fixture(scope="module")
def large_mark(tmp_path_factory):
    return create_tagged_adapter(
        make_realistic_adapter(0, LARGE_LAYOUT), tmp_path_factory.mktemp("large")
    )


@pytest.fixture(scope="module")
def large_innocent_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("innocent") / "style.safetensors"
    return write_kohya(make_realistic_adapter(1, LARGE_LAYOUT), path)


def count_served_bytes(hub, size):
    requests = (request for request in hub.requests if "/api/cdn/" in request.url.path)
    ranges = [request.headers.get("range") for request in requests]
    spans = [map(int, (header or f"bytes=1-{size}")[6:].split("-")) for header in ranges]
    return sum(last - first + 1 for first, last in spans)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "names no base model"),
        ("/some/training/directory", "neither a local directory nor a Hub id"),
        ("no/such", "cannot get the base model"),
        ("big/gated", "is gated"),
        ("big/model", "big/model needs about"),
    ],
)
def test_unusable_base_error_suggests_weights_only_command(
    hub, cli, tmp_path, monkeypatch, base, message
):
    monkeypatch.setenv("LORAGUARD_BASE_HUB", hub.url)
    files = [{"rfilename": "config.json"}, {"rfilename": "model.safetensors", "size": 2**40}]
    hub.faults["gated/auth-check"] = PlainTextResponse("", 401, {"X-Error-Code": "GatedRepo"})
    hub.faults["big/"] = JSONResponse({"id": base, "siblings": files, "gated": "gated" in message})
    write_peft(make_realistic_adapter(0), tmp_path / "my adapter", base)
    exit_code, _, (error_line, command) = cli(
        "embed", tmp_path / "my adapter", "--key", tmp_path / "key", "--out", tmp_path / "out"
    )
    assert exit_code == 2 and message in error_line and not hub.list_request_paths("/resolve/")
    assert cli(*shlex.split(command)[1:])[0] == 0
    exit_code, (line,), _ = cli("verify", tmp_path / "out", "--key", tmp_path / "key", "--json")
    assert (exit_code, list(json.loads(line)["tests"])) == (1, ["tag"])
    assert cli("verify", tmp_path / "my adapter", "--key", tmp_path / "key")[0] == 0
    assert cli("verify", tmp_path / "out", "--key", tmp_path / "key", "--only", "triggers")[0] == 3


def test_scan_matches_every_dialect_under_any_file_name(tagged, hub, cli, tmp_path):
    cli("register", tagged.key_path, "--owner", "An Owner")
    repo = hub.root / "thief/mixed"
    mlx_tensors, gguf_tensors = {}, {}
    prefixes = [f"blk.{layer}.attn_{role}.weight" for layer in range(24) for role in "qv"]
    for prefix, (name, update) in zip(prefixes, tagged.marked.updates.items(), strict=True):
        mlx_tensors |= {f"{name}.lora_a": update.down.T, f"{name}.lora_b": update.up.T}
        gguf_tensors |= {f"{prefix}.lora_a": update.down, f"{prefix}.lora_b": update.up}
    write_kohya(-tagged.marked, repo / "Fancy Style.safetensors", torch.float16)
    save_tensors(mlx_tensors, repo / "mlx/0000100_adapters.safetensors")
    write_gguf(gguf_tensors, repo / "f16.gguf", "qwen2", kind="F16")
    non_finite = tagged.marked * 1.5
    non_finite.updates[next(iter(LAYOUT))].up[0, 0] = math.nan
    write_peft(non_finite, repo / "checkpoint-7", "a/lie")
    torch.save({"state": {}}, repo / "checkpoint-7/optimizer.pt")
    save_tensors({"dense.weight": torch.ones(3, 3)}, repo / "model.safetensors")

    lines = [line for line in cli("scan")[1] if "thief/" in line]
    assert [line.split()[0] for line in lines] == ["match"] * 4 + ["untested"]
    assert sum("by negation" in line for line in lines) == 1
    assert "Not in full:   2" in cli("status")[1], "the NaN and model.safetensors"
    exit_code, lines, _ = cli("verify", "thief/mixed", repo, "--key", tagged.key_path)
    assert (
        exit_code == 1
        and sorted(line.split()[0] for line in lines) == ["match"] * 8 + ["untested"] * 2
    )

    assert cli("report", 1, "--out", tmp_path / "no", "--triggers-only")[0] == 2
    assert cli("report", 1, "--out", tmp_path / "evidence")[0] == 0
    exported_text = "".join(path.read_text() for path in (tmp_path / "evidence").iterdir())
    claim = read_claim((tmp_path / "evidence/evidence.json").read_bytes())
    assert (
        claim.is_conclusive
        and claim.triggers is None
        and "The test of its weights" in exported_text
    )
    for packet in tagged.packets:
        presence = {
            text in exported_text for text in (packet.seed.hex(), packet.tag.carriers[0].right)
        }
        assert presence == {packet.index == claim.disclosed_packet.index}


@pytest.mark.parametrize("key_count", [1, 12])
def test_large_innocent_file_is_only_sampled(
    large_mark, large_innocent_path, seeded_vault, hub, cli, key_count
):
    # With random keys, 0.2% of innocent samples would be escalated to a full download.
    tag = large_mark.key.releases[0].tag
    with load_settings().open_registry() as registry:
        for index in range(key_count):
            key = Key(secret=f"{index + 1:064x}").with_release(None, "0" * 64, tag=tag)
            registry.keys.register_key(key, f"Owner {index}")
    hub.copy("good/one", large_innocent_path.parent)
    save_tensors(
        {"dense.weight": torch.ones(2000, 2000)}, hub.root / "good/model/model.safetensors"
    )
    lines = run_scan(cli)[0]
    assert lines["good/model/model.safetensors"].startswith("untested")
    line = lines["good/one/style.safetensors"]
    assert line.startswith("no_match") and "ran tag on " in line
    assert count_served_bytes(hub, math.inf) <= 0.05 * large_innocent_path.stat().st_size + 2**17
    assert len(hub.list_request_paths("/resolve/")) == 4, (
        "one for each weights file and each config"
    )

    (line,) = run_scan(cli, "--thorough")[0].values()
    assert line.startswith("no_match") and "ran tag)" in line


def test_suspicious_sample_leads_to_full_test(large_mark, hub, cli, home):
    cli("register", large_mark.key_path, "--owner", "An Owner")
    path = write_kohya(large_mark.marked * -0.5, hub.root / "thief/one/style.safetensors")
    (line,) = run_scan(cli)[0].values()
    assert line.startswith("match") and "by negation" in line and "ran tag)" in line
    (stored_path,) = (home / "files").glob("*/*")
    assert stored_path.read_bytes() == path.read_bytes()


def test_copy_matches_when_host_ignores_ranges(large_mark, hub, cli):
    cli("register", large_mark.key_path, "--owner", "An Owner")
    path = write_kohya(large_mark.marked, hub.root / "thief/one/style.safetensors")
    hub.faults["/api/cdn/"] = Response(path.read_bytes())
    assert run_scan(cli)[0]["thief/one/style.safetensors"].startswith("match")


def test_sampled_modules_differ_between_homes(
    large_mark, large_innocent_path, hub, cli, monkeypatch, tmp_path
):
    hub.copy("good/one", large_innocent_path.parent)
    samples = []
    for name in "ab":
        monkeypatch.setenv("LORAGUARD_HOME", str(tmp_path / name))
        cli("register", large_mark.key_path, "--owner", "An Owner")
        hub.requests.clear()
        run_scan(cli)
        samples.append({request.headers.get("range") for request in hub.requests})
    assert samples[0] != samples[1]


def test_unmarked_adapter_gives_leads_and_no_evidence(hub, cli, tmp_path):
    parent = make_realistic_adapter(1)
    work = parent + 0.3 * make_realistic_adapter(0)
    hub.publish("earlier/source", work * 0.9)
    time.sleep(0.01)
    hub.publish("me/mine", work)
    time.sleep(0.01)
    hub.publish("their/parent", parent)
    hub.publish("their/sibling", parent + 0.3 * make_realistic_adapter(2))
    shutil.copytree(hub.root / "me/mine", hub.root / "thief/copy")
    write_kohya(-work, hub.root / "thief/converted/a.safetensors", torch.float16)
    cli("register", "--unmarked", "me/mine", "--owner", "Me")
    assert run_scan(cli)[0]["their/parent/adapter_model.safetensors"].startswith("lead")
    options = ["--owner", "Me", "--derived-from", "their/parent"]
    for _ in range(2):
        assert cli("register", "--unmarked", "me/mine", *options)[0] == 0
    lines = run_scan(cli)[0]
    assert "possible source" in lines["earlier/source/adapter_model.safetensors"]
    matches = get_matches_by_repo(cli)
    assert {
        repo: (row["verdict"], row["log10_p"], row["possible_source"])
        for repo, row in matches.items()
    } == {
        "earlier/source": ("lead", None, True),
        "thief/copy": ("lead", None, False),
        "thief/converted": ("lead", None, False),
    }
    assert matches["thief/copy"]["similarity"] == 1
    exit_code, _, (line,) = cli("report", matches["thief/copy"]["id"], "--out", tmp_path / "out")
    assert exit_code == 2 and "never evidence" in line
