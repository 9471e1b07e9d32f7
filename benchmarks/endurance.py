"""Run the scanner's commands on a very large local Hub, or on a faulty one while killing them.

python -m benchmarks.endurance size --repos 100000
python -m benchmarks.endurance crashes --kills 50     (as root, to mount a small disk)
"""

import argparse
import os
import random
import subprocess
import time

import psutil
import torch
import transformers

from benchmarks import common
from benchmarks.reference import BASES
from scanner.demo.hub.faults import FaultConfig
from scanner.demo.hub.rate_limits import Quotas
from scanner.demo.hub.server import create_app
from scanner.http_server import serve_in_thread
from scanner.settings import Settings
from watermarking import read_adapter
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.key import Key
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model

LAYOUT = {
    f"encoder.block.{index}.layer.0.SelfAttention.{projection}": (128, 128)
    for index in (0, 1)
    for projection in "qv"
}
SHORT_TIMEOUTS = {"timeout_seconds": 0.5, "retry_seconds": 0}
DISK_FULL_MESSAGES = ("full", "No space", "disk I/O")


def populate_hub(hub_directory, repo_count, adapter_interval):
    """Make one in `adapter_interval` repos an adapter, and a tenth of those a marked copy."""
    key, marked_path = common.create_random_tagged_copy(LAYOUT)
    marked = read_adapter(marked_path).adapter
    marked_repos = set()
    for index in range(repo_count):
        repo = f"account{index % 100}/{index}"
        if index % (10 * adapter_interval) == 0:
            write_peft(marked * random.uniform(-2, 2), hub_directory / repo, "a/base")
            marked_repos.add(repo)
        elif index % adapter_interval == 0:
            write_peft(common.make_random_adapter(LAYOUT, 2), hub_directory / repo, "a/base")
        else:
            (hub_directory / repo).mkdir(parents=True)
            (hub_directory / repo / "README.md").write_text(str(index))
    return key, marked_repos


def start_command(arguments, home, hub_url, **settings):
    settings |= {"home": home, "hub": hub_url}
    variables = {f"LORAGUARD_{name.upper()}": str(value) for name, value in settings.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return psutil.Popen([common.COMMAND, *arguments], env=os.environ | variables, **pipes)


def read_results(home):
    """Return the sorted (repo, verdict, operation) of all matches, and the untested counts."""
    with Settings(home=home).open_registry() as registry:
        matches = registry.matches.list_all()
        rows = sorted((match.location.repo, match.verdict, match.operation) for match in matches)
        return rows, dict(registry.measure_coverage().untested_counts)


def measure_large_hub(options):
    """Scan under the anonymous quota, with its window shortened from 5 minutes to 5 seconds."""
    for repo_count in (options.repos // 10, options.repos):
        directory = common.create_temporary_directory()
        quotas = Quotas(window_seconds=5)
        key, marked_repos = populate_hub(directory / "hub", repo_count, adapter_interval=10)
        common.register_keys(directory / "home", [key])
        with serve_in_thread(create_app(directory / "hub", quotas)) as url:
            start_time = time.monotonic()
            process = start_command(["scan"], directory / "home", url)
            peak_rss = 0
            for line_index, _ in enumerate(process.stdout):
                if line_index % 100 == 0:
                    peak_rss = max(peak_rss, process.memory_info().rss)
                    cpu_seconds = sum(process.cpu_times()[:2])
            row = {"repos": repo_count, "seconds": round(time.monotonic() - start_time)}
        matches, untested_counts = read_results(directory / "home")
        row |= {"CPU seconds": round(cpu_seconds), "peak MB": peak_rss >> 20}
        row["marked copies"] = len(marked_repos)
        row["matches are exact"] = {repo for repo, *_ in matches} == marked_repos
        row |= {"untested": untested_counts, **quotas.request_counts, "429s": quotas.rejected_count}
        common.print_json(row)


def create_trigger_key(base_directory):
    """Create a tiny base and a key for it, so that every adapter also needs a trigger test."""
    config = transformers.T5Config(
        d_model=128, d_kv=32, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(base_directory)
    transformers.AutoTokenizer.from_pretrained(BASES["flan"]).save_pretrained(base_directory)
    model = load_model(find_base(str(base_directory)))
    return Key.generate().with_release(model.create_trigger_part(LAYOUT))


def kill_daemon_repeatedly(home, hub_url, options):
    """Kill the daemon at random times, and fill its disk before every tenth kill."""
    rng = random.Random(0)
    padding_path = home.with_name("padding")
    log_lines = []
    unfinished_count = 0
    for kill_index in range(options.kills):
        daemon = start_command(["daemon", "--interval", "1"], home, hub_url, **SHORT_TIMEOUTS)
        daemon.stdout.readline()
        if kill_index % 10 == 5:
            time.sleep(rng.uniform(0, 0.5))
            subprocess.run(
                ["dd", "if=/dev/zero", f"of={padding_path}", "bs=64k"], capture_output=True
            )
        time.sleep(rng.uniform(0, options.max_kill_delay))
        daemon.kill()
        log_lines += daemon.communicate()[0].decode().splitlines()
        padding_path.unlink(missing_ok=True)
        with Settings(home=home).open_registry() as registry:
            backlog = registry.measure_backlog()
        if backlog.file_count or backlog.test_count:
            unfinished_count += 1
    error_count = sum(any(text in line for text in DISK_FULL_MESSAGES) for line in log_lines)
    return {"kills with a backlog": unfinished_count, "full-disk errors": error_count}


def measure_crash_recovery(options):
    """Compare the matches after crashes and faults with those of a scan without faults."""
    directory = common.create_temporary_directory()
    tag_key, marked_repos = populate_hub(directory / "hub", options.adapters, adapter_interval=1)
    keys = [tag_key, create_trigger_key(directory / "base")]
    faults = FaultConfig(0, hang_seconds=2)
    control_home = directory / "control"
    home = directory / "disk/home"
    home.parent.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", home.parent], check=True)
    try:
        with serve_in_thread(create_app(directory / "hub", None, faults)) as url:
            common.register_keys(control_home, keys)
            start_command(["scan"], control_home, url).communicate()
            common.register_keys(home, keys)
            faults.fraction = 0.03
            row = {"kills": options.kills} | kill_daemon_repeatedly(home, url, options)
            for _ in range(6):
                start_command(["scan"], home, url, **SHORT_TIMEOUTS).communicate()
                matches, untested_counts = read_results(home)
                if not untested_counts:
                    break
        row |= {
            **faults.injected_counts,
            "marked copies": len(marked_repos),
            "matches": len(matches),
        }
        is_equal = (matches, untested_counts) == read_results(control_home)
        common.print_json(row | {"untested": untested_counts, "equals control": is_equal})
    finally:
        subprocess.run(["umount", home.parent], check=True)


def main():
    benchmarks = {"size": measure_large_hub, "crashes": measure_crash_recovery}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--repos", type=int, default=100_000)
    parser.add_argument("--adapters", type=int, default=1500)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--max-kill-delay", type=float, default=7, help="In seconds.")
    options = parser.parse_args()
    torch.manual_seed(0)
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
