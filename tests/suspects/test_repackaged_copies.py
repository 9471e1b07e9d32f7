"""`verify` and `scan` agree on copies whose marked modules are stored in unusual ways."""

import json
import shutil

import pytest
import torch
from fixtures.dialects import save_tensors
from fixtures.hostile_files import write_surrogate_safetensors
from safetensors.torch import load_file

WEIGHTS = "adapter_model.safetensors"
EXPECTED_VERDICTS = {
    "copy/nested": "match",
    "copy/surrogate": "match",
    "copy/prefixed": "match",
    "copy/prefixed-with-zeroed-module": "match",
    "copy/base-layer": "untested",
    "copy/renamed-matrices": "untested",
    "innocent/classifier": "no_match",
}


@pytest.fixture
def repos(tagged, hub):
    """Publish the repos of EXPECTED_VERDICTS, and return their root directory."""
    marked = load_file(tagged.directory / "marked" / WEIGHTS)
    first_module = f"base_model.model.{min(tagged.marked.updates)}."
    zeroed_tensors = {
        name: tensor * 0 for name, tensor in marked.items() if name.startswith(first_module)
    }
    prefixed = {
        name.replace(".model.model.", ".model.student."): tensor for name, tensor in marked.items()
    }
    # The base is unavailable, and so much larger than the update that no test can find the mark.
    base = 1e4 * torch.randn(192, 384, generator=torch.Generator().manual_seed(0))
    merged = {
        name: base + update.up @ update.down for name, update in tagged.marked.updates.items()
    }
    base_layers = {
        f"base_model.model.{name}.base_layer.weight": tensor for name, tensor in merged.items()
    }
    renamed = {f"block{index}.weight": tensor for index, tensor in enumerate(merged.values())}
    head = {"base_model.model.classifier.dense.weight": torch.ones(192, 384)}
    for repo, tensors in {
        "copy/prefixed": prefixed,
        "copy/prefixed-with-zeroed-module": prefixed | zeroed_tensors,
        "copy/base-layer": base_layers | zeroed_tensors,
        "copy/renamed-matrices": renamed | zeroed_tensors,
        "innocent/classifier": load_file(tagged.directory / "original" / WEIGHTS) | head,
    }.items():
        save_tensors(tensors, hub.root / repo / WEIGHTS)
    write_surrogate_safetensors(marked, hub.root / "copy/surrogate" / WEIGHTS)
    (hub.root / "copy/nested").mkdir()
    torch.save({"model": marked}, hub.root / "copy/nested/weights.dat")
    for repo in EXPECTED_VERDICTS:
        shutil.copy(tagged.directory / "marked/adapter_config.json", hub.root / repo)
    return hub.root


def test_verify_never_reports_no_match_for_repackaged_copy(tagged, repos, cli):
    verdicts = {}
    for repo in EXPECTED_VERDICTS:
        _, (line,), _ = cli("verify", repos / repo, "--key", tagged.key_path, "--json")
        verdicts[repo] = json.loads(line)["verdict"]
    assert verdicts == EXPECTED_VERDICTS


def test_scan_never_reports_no_match_for_repackaged_copy(tagged, repos, cli):
    assert cli("register", tagged.key_path, "--owner", "An Owner")[0] == 0
    exit_code, lines, errors = cli("scan")
    assert exit_code == 0, errors
    rows = [line.split() for line in lines[:-1]]
    assert {path.rpartition("/")[0]: verdict for verdict, path, *_ in rows} == EXPECTED_VERDICTS
