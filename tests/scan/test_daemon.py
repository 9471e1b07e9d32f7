"""The daemon as a process: its log, its monitoring endpoints and its shutdown."""

import json
import shutil
import signal
import time

import httpx2
import torch
from fastapi.responses import StreamingResponse
from fixtures.dialects import save_tensors
from fixtures.hostile_files import write_hostile_pickles, write_surrogate_safetensors
from fixtures.scans import (
    get_match_verdicts,
    get_reason_codes,
    get_status,
    list_matched_repos,
    populate_hub,
    register_key,
    start_command,
    wait_until,
)
from fixtures.tags import make_realistic_adapter
from safetensors.torch import load_file

from scanner.sources.headers import MIN_RANGED_READ_BYTES
from watermarking.dialects.peft.writer import write_peft

WEIGHTS = "adapter_model.safetensors"
FLUX_KEY_LIST = "adapters/keylists/InvokeAI__flux_lora_kohya_format.json"
FLUX_RANK = 2
LLAMA_RANK = 2
LLAMA_3_8B_LAYOUT = {
    f"model.layers.{layer}.{module}": shape
    for layer in range(32)
    for module, shape in {
        "self_attn.q_proj": (4096, 4096),
        "self_attn.k_proj": (1024, 4096),
        "self_attn.v_proj": (1024, 4096),
        "self_attn.o_proj": (4096, 4096),
        "mlp.gate_proj": (14336, 4096),
        "mlp.up_proj": (14336, 4096),
        "mlp.down_proj": (4096, 14336),
    }.items()
}
SHUTDOWN_TIMEOUT_SECONDS = 15


def write_flux_adapter(reference, path, seed):
    """Write random factors under the tensor names and widths of a published kohya file."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in json.loads((reference / FLUX_KEY_LIST).read_text())["keys"].items():
        if name.endswith(".alpha"):
            tensors[name] = torch.tensor(float(FLUX_RANK))
        else:
            size = (FLUX_RANK, shape[1]) if "lora_down" in name else (shape[0], FLUX_RANK)
            tensors[name] = 0.02 * torch.randn(size, generator=generator)
    return save_tensors({name: tensor.half() for name, tensor in tensors.items()}, path)


def write_llama_adapter(directory, seed):
    write_peft(
        make_realistic_adapter(seed, LLAMA_3_8B_LAYOUT, LLAMA_RANK), directory, "/no/such-base"
    )
    tensors = load_file(directory / WEIGHTS)
    save_tensors({name: tensor.bfloat16() for name, tensor in tensors.items()}, directory / WEIGHTS)
    return directory


def embed_and_register(cli, original, output_path):
    key_path = original.with_suffix(".key")
    result = cli("embed", original, "--weights-only", "--key", key_path, "--out", output_path)
    assert result[0] == 0, result
    assert cli("register", key_path, "--owner", "An Owner")[0] == 0


def test_daemon_finds_large_copies_beside_hostile_files(reference, hub, cli, tmp_path):
    flux_copy, llama_copy = hub.root / "thief/flux/style.safetensors", hub.root / "thief/llama"
    flux = write_flux_adapter(reference, tmp_path / "flux.safetensors", seed=0)
    embed_and_register(cli, flux, flux_copy)
    embed_and_register(cli, write_llama_adapter(tmp_path / "llama", seed=0), llama_copy)
    large_paths = [
        flux_copy,
        llama_copy / WEIGHTS,
        write_flux_adapter(reference, hub.root / "good/flux/style.safetensors", seed=1),
        write_llama_adapter(hub.root / "good/llama", seed=1) / WEIGHTS,
    ]
    assert all(path.stat().st_size >= MIN_RANGED_READ_BYTES for path in large_paths)
    write_surrogate_safetensors(load_file(flux_copy), hub.root / "thief/surrogate/a.safetensors")
    hostile_repos = {f"hostile/{kind}" for kind in write_hostile_pickles(hub.root / "hostile")}
    published_repos = set()
    for group in ("trained", "wild"):
        for config in (reference / "adapters" / group).glob("*/adapter_config.json"):
            published_repos.add(repo := f"{group}/{config.parent.name}")
            shutil.copytree(config.parent, hub.root / repo, copy_function=shutil.copyfile)

    verdicts = {}
    with start_command("daemon", "--interval", "1") as daemon:
        for event in map(json.loads, daemon.stdout):
            assert event["level"] != "error", event
            if event["event"] == "scan finished":
                break
            if event["event"] == "candidate":
                verdicts[event["repo"]] = event["verdict"]
        reason_codes = get_reason_codes(cli)
        backlog = get_status(cli)["backlog"]
        # The signal arrives during a download that would never end.
        chunks = (time.sleep(0.1) or b"x" for _ in range(10**4))
        hub.faults["/api/cdn/slow/"] = StreamingResponse(chunks)
        write_flux_adapter(reference, hub.root / ".staging/flux/style.safetensors", seed=2)
        (hub.root / ".staging").rename(hub.root / "slow")
        wait_until(lambda: hub.list_request_paths("/api/cdn/slow/"))
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(SHUTDOWN_TIMEOUT_SECONDS) == 0

    stolen_verdicts = dict.fromkeys(["thief/flux", "thief/llama", "thief/surrogate"], "match")
    assert get_match_verdicts(cli) == stolen_verdicts
    assert {verdicts.pop(repo) for repo in published_repos} == {"no_key"}
    innocent_verdicts = dict.fromkeys(["good/flux", "good/llama"], "no_match")
    assert verdicts == stolen_verdicts | innocent_verdicts | dict.fromkeys(
        hostile_repos, "untested"
    )
    assert {f"{repo}/adapter_model.bin" for repo in hostile_repos} <= reason_codes.keys()
    assert (backlog["files"], backlog["tests"]) == (0, 0)
    for repo in ("thief/flux", "thief/llama"):
        requests = (request for request in hub.requests if f"/cdn/{repo}/" in request.url.path)
        assert any("range" in request.headers for request in requests)


def test_two_daemons_share_a_home_find_later_uploads_and_stop_cleanly(tagged, hub, cli):
    def get_metrics():
        return "".join(
            httpx2.get(f"{url}/metrics", trust_env=False, verify=False).text for url in urls
        )

    register_key(cli, tagged)
    stolen_repos = populate_hub(hub, tagged)
    arguments = ["daemon", "--interval", "1", "--monitor-port", "0"]
    with start_command(*arguments) as first_daemon, start_command(*arguments) as second_daemon:
        daemons = [first_daemon, second_daemon]
        urls = [json.loads(daemon.stdout.readline())["url"] for daemon in daemons]
        wait_until(lambda: 'loraguard_scans_total{result="finished"}' in get_metrics())
        assert 'loraguard_files_total{verdict="match"} 4.0' in get_metrics()
        assert "loraguard_backlog_tests 0.0" in get_metrics()
        assert httpx2.get(f"{urls[0]}/healthz", trust_env=False).json() == {"status": "ok"}
        assert list_matched_repos(cli) == stolen_repos
        hub.publish(".staging/upload", tagged.marked)
        (hub.root / ".staging").rename(hub.root / "late")
        wait_until(lambda: "late/upload" in list_matched_repos(cli))
        for daemon in daemons:
            daemon.send_signal(signal.SIGTERM)
        logs = [[json.loads(line) for line in daemon.stdout] for daemon in daemons]
        assert [daemon.wait(SHUTDOWN_TIMEOUT_SECONDS) for daemon in daemons] == [0, 0]
    assert [log[-1]["event"] for log in logs] == ["daemon stopped"] * 2
    events = [event for log in logs for event in log]
    assert all(event["level"] != "error" for event in events)
    assert [event["verdict"] for event in events if event.get("repo") == "late/upload"] == ["match"]
