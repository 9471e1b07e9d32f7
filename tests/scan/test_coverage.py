"""Every file that could hold weights ends with one verdict or one listed skip reason."""

import json
import shutil
from collections import Counter
from threading import Event

import gguf
import pytest
import torch
from fastapi.responses import JSONResponse
from fixtures.dialects import save_tensors
from fixtures.scans import (
    get_match_verdicts,
    get_reason_codes,
    get_status,
    register_key,
    run_scan,
)
from fixtures.tags import LAYOUT, make_realistic_adapter
from safetensors.torch import load_file
from structlog.testing import capture_logs

from scanner.daemon import scheduler as daemon
from scanner.settings import load_settings
from watermarking.keys.key import Key
from watermarking.keys.parts import BaseIdentity, TriggerPart

WEIGHTS = "adapter_model.safetensors"
SHARDS = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]
SKIPPED_BY_NAME = {"thief/archive/style.zip": "archive"} | {
    f"thief/sharded/{name}": "checkpoint" for name in SHARDS
}


def publish_skipped_files(hub, tagged):
    """Return the expected code of each `repo/path`."""
    shutil.make_archive(hub.root / "thief/archive/style", "zip", tagged.directory / "marked")
    for name in SHARDS:
        save_tensors({f"{name}.weight": torch.ones(3, 3)}, hub.root / "thief/sharded" / name)
    (hub.root / "thief/sharded/model.safetensors.index.json").write_text("{}")
    (hub.root / "thief/sharded/README.md").write_text("No weights are in this file.")
    save_tensors({"vector": torch.ones(3)}, hub.root / "thief/plain/embedding.safetensors")
    writer = gguf.GGUFWriter(hub.root / "thief/plain/model-f32.gguf", "llama")
    writer.add_tensor("blk.0.attn_q.weight", torch.ones(4, 4).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return SKIPPED_BY_NAME | {
        "thief/plain/embedding.safetensors": "no_lora_factors",
        "thief/plain/model-f32.gguf": "checkpoint",
    }


def run_daemon_once(monkeypatch):
    """Return the log events and the metrics of one scan."""
    stop = Event()
    monitors = []

    def record_and_stop(self, result, record_scan=daemon.Monitor.record_scan):
        record_scan(self, result)
        monitors.append(self)
        stop.set()

    monkeypatch.setattr(daemon.Monitor, "record_scan", record_and_stop)
    with capture_logs() as events:
        daemon.run_daemon(load_settings(), stop)
    (metrics_route,) = (
        route for route in monitors[0].create_app().routes if route.path == "/metrics"
    )
    return events, metrics_route.endpoint().body.decode()


def test_skipped_files_are_printed_counted_and_listed(tagged, hub, cli, start_portal):
    register_key(cli, tagged)
    expected = publish_skipped_files(hub, tagged)
    lines, summary = run_scan(cli)
    assert {name: line.rpartition("[")[2][:-1] for name, line in lines.items()} == expected
    assert summary.endswith(": 5 untested.")
    assert not hub.list_request_paths("thief/archive") and not hub.list_request_paths(
        "thief/sharded"
    )
    assert get_reason_codes(cli) == expected
    status = get_status(cli)
    assert status["untested"] == status["reason_codes"] == Counter(expected.values())
    assert status["files"] == 5 and "Not in full:   5" in cli("status")[1]
    assert run_scan(cli)[0] == {}

    user = start_portal().create_user("An Owner")
    files = user.api.get("unread?kind=skipped").json()
    assert {f"{file['repo']}/{file['path']}": file["reason_code"] for file in files} == expected
    assert user.api.get("unread/counts").json() == status["untested"]
    assert user.api.get("unread?kind=unfetched").json() == []
    page = user.pages.get("/unread?kind=skipped").text
    assert "Skipped (5)" in page and "style.zip" in page


def test_daemon_logs_each_skipped_file_with_its_code(tagged, hub, cli, monkeypatch):
    register_key(cli, tagged)
    expected = publish_skipped_files(hub, tagged)
    events, metrics = run_daemon_once(monkeypatch)
    file_events = (event for event in events if event["event"] == "candidate")
    assert {
        f"{event['repo']}/{event['path']}": event["reason_code"] for event in file_events
    } == expected
    assert 'loraguard_files_total{verdict="untested"} 5.0' in metrics


def test_later_commit_replaces_a_skip(tagged, hub, cli):
    register_key(cli, tagged)
    expected = publish_skipped_files(hub, tagged)
    run_scan(cli)
    for repo in ("thief/archive", "thief/plain"):
        (hub.root / repo / "README.md").write_text("A new commit.")
    shutil.copy(
        tagged.directory / "marked" / WEIGHTS, hub.root / "thief/plain/embedding.safetensors"
    )
    run_scan(cli)
    del expected["thief/plain/embedding.safetensors"]
    assert get_reason_codes(cli) == expected
    assert get_status(cli)["untested"] == Counter(expected.values())
    assert get_match_verdicts(cli) == {"thief/plain": "match"}


def test_status_lists_ten_skips_of_a_kind_unless_all_is_given(tagged, hub, cli):
    register_key(cli, tagged)
    siblings = [{"rfilename": f"{index}.zip"} for index in range(25)]
    listing = [{"id": "many/archives", "sha": "c" * 40, "siblings": siblings}]
    hub.faults["/api/models"] = JSONResponse(listing)
    run_scan(cli)
    assert get_status(cli)["untested"] == {"archive": 25}
    assert len(get_status(cli)["examples"]["archive"]) == 10
    assert sum(".zip" in line for line in cli("status", "--all")[1]) == 25


def test_renamed_and_nested_copies_match(tagged, hub, cli):
    register_key(cli, tagged)
    directory = hub.publish("thief/renamed", tagged.marked)
    (directory / WEIGHTS).rename(directory / "weights.dat")
    (hub.root / "thief/nested").mkdir()
    tensors = load_file(directory / "weights.dat")
    torch.save({"model": tensors}, hub.root / "thief/nested/last.pt")
    lines, _ = run_scan(cli)
    assert lines["thief/renamed/weights.dat"].startswith("match")
    assert lines["thief/nested/last.pt"].startswith("match")


def test_copies_named_as_trainer_state_or_text_match(tagged, hub, cli):
    register_key(cli, tagged)
    directory = hub.publish("thief/named", 0 * tagged.original)
    marked_path = tagged.directory / "marked" / WEIGHTS
    shutil.copy(marked_path, directory / "real.safetensors.txt")
    torch.save(load_file(marked_path), directory / "optimizer.pt")
    torch.save({"last_epoch": 3}, directory / "scheduler.pt")
    lines, _ = run_scan(cli)
    assert {name.rpartition("/")[2]: line.split()[0] for name, line in lines.items()} == {
        WEIGHTS: "no_match",
        "optimizer.pt": "match",
        "real.safetensors.txt": "match",
    }


def test_copy_seen_after_every_disclosure_is_listed(tagged, hub, cli, start_portal):
    register_key(cli, tagged)
    hub.publish("thief/early", tagged.marked)
    run_scan(cli)
    with load_settings().open_registry() as registry:
        for packet in tagged.packets:
            registry.keys.record_disclosure(tagged.key.releases[0].commitment, packet.index)
    hub.publish("thief/late", tagged.marked * 2)
    lines, _ = run_scan(cli)
    assert get_status(cli)["untested"] == {"packets_disclosed": 1}
    assert lines[f"thief/late/{WEIGHTS}"].endswith("[packets_disclosed]")
    assert get_match_verdicts(cli) == {"thief/early": "match"}
    api = start_portal().create_user("An Owner").api
    (file,) = api.get(f"keys/{tagged.key.id}/tests?unfinished=true").json()
    assert (file["repo"], file["reason_code"]) == ("thief/late", "packets_disclosed")


@pytest.mark.parametrize("zero_module", [next(iter(LAYOUT)), "model.layers.0.mlp.up_proj"])
@pytest.mark.parametrize(
    ("form", "expected_verdict"),
    [("base_layer", "untested"), ("modules_to_save", "untested"), ("prefix", "match")],
)
def test_marked_modules_beside_a_zero_module_are_not_cleared(
    tagged, hub, cli, form, expected_verdict, zero_module
):
    register_key(cli, tagged)
    directory = hub.publish("thief/hidden", tagged.marked)
    tensors = {
        f"base_model.model.{zero_module}.lora_A.weight": torch.zeros(8, 384),
        f"base_model.model.{zero_module}.lora_B.weight": torch.zeros(192, 8),
    }
    for name, update in list(tagged.marked.updates.items())[:12]:
        if form == "prefix":
            tensors[f"base_model.model.wrapper.{name}.lora_A.weight"] = update.down
            tensors[f"base_model.model.wrapper.{name}.lora_B.weight"] = update.up
        else:
            infix = ".base_layer" if form == "base_layer" else ""
            tensors[f"base_model.model.{name}{infix}.weight"] = update.up @ update.down
    save_tensors(tensors, directory / WEIGHTS)
    lines, _ = run_scan(cli)
    assert lines[f"thief/hidden/{WEIGHTS}"].startswith(expected_verdict)
    assert get_reason_codes(cli) == {f"thief/hidden/{WEIGHTS}": "partly_applied"}


def test_portal_does_not_clear_a_file_whose_trigger_test_is_pending(
    tagged, hub, cli, start_portal, monkeypatch
):
    base = BaseIdentity(name="a/b", revision=None, files={"config.json": "11" * 32})
    triggers = TriggerPart(base=base, pool="22" * 32, modules=LAYOUT)
    key = Key(secret="3" * 64).with_release(triggers, tag=tagged.key.releases[0].tag)
    with load_settings().open_registry() as registry:
        registry.keys.register_key(key, "An Owner")
        registry.keys.register_key(tagged.key, "An Owner")
    monkeypatch.setenv("LORAGUARD_ALLOWED_BASES", json.dumps(["other/*"]))
    hub.publish("good/one", make_realistic_adapter(1))
    run_scan(cli)
    user = start_portal().create_user("An Owner")
    assert ">no match<" not in user.pages.get(f"/keys/{key.id}/tests").text
    assert ">no match<" in user.pages.get(f"/keys/{tagged.key.id}/tests").text
    files = user.api.get(f"keys/{key.id}/tests").json()
    assert {file["test"]: file["reason_code"] for file in files} == {
        "tag": "base_unavailable",
        "triggers": "base_unavailable",
    }


@pytest.fixture
def copies_in_several_batches(tagged, hub, cli, monkeypatch):
    register_key(cli, tagged)
    monkeypatch.setattr("scanner.scan.scanner.FETCH_BATCH_SIZE", 2)
    for index in range(7):
        hub.publish(f"thief/{index}", tagged.marked.select_modules(list(LAYOUT)[:8]))


def test_summary_counts_each_file_once(copies_in_several_batches, cli):
    _, lines, _ = cli("scan")
    assert lines[-1].endswith(": 7 match.") and len(lines) == 8


def test_metrics_count_each_file_once(copies_in_several_batches, monkeypatch):
    assert 'loraguard_files_total{verdict="match"} 7.0' in run_daemon_once(monkeypatch)[1]
