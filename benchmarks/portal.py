"""Compare page latency on an empty registry and on one with a million results, during a scan.

python -m benchmarks.portal
"""

import argparse
import http.client
import os
import signal
import sqlite3
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

from benchmarks import common
from registry.database import format_timestamp
from scanner.scan.scanner import run_scan
from scanner.settings import Settings
from watermarking import embed_watermark, load_key
from watermarking.dialects.peft.writer import write_peft

KEY_COUNT = 4
ROUND_COUNT = 20
REQUESTS_PER_ROUND = 5
NEW_REPO_COUNT = 1500
LAYOUT = {f"layers.{index}.q_proj": (256, 256) for index in range(16)}
CASES = {
    "empty_ms": ("empty", signal.SIGSTOP),
    "full_ms": ("full", signal.SIGSTOP),
    "full_scanning_ms": ("full", signal.SIGCONT),
    "empty_during_scan_ms": ("empty", signal.SIGCONT),
}
"""The home whose portal is queried, and the signal that pauses or resumes the scan of `full`."""

# Of the files, 1 in 50 was not fetched, 1 in 100 was partly tested, and 1 in 100 is a match.
INSERT_RESULTS_SQL = """
CREATE TEMP TABLE numbers AS
WITH RECURSIVE counter (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < {file_count})
SELECT n, printf('%064x', n) AS hash FROM counter;
INSERT INTO contents (hash, weights_sha256, layout_id, first_seen_at)
SELECT hash, hash, 1, '{now}' FROM numbers;
INSERT INTO candidates (hub, repo, commit_sha, path, seen_at, state, content_hash)
SELECT 'old', 'account/repo-' || n, hash, 'adapter_model.safetensors', '{now}', 'read', hash
FROM numbers;
INSERT INTO candidates (hub, repo, commit_sha, path, seen_at, state, problem)
SELECT 'old', 'gated/repo-' || n, hash, 'a.safetensors', '{now}', 'gated', 'the repo is gated'
FROM numbers WHERE n % 50 = 0;
INSERT INTO results (content_hash, release_id, test, outcome, tested_at)
SELECT hash, releases.id, 'tag',
    iif(n % 100 = 1, json_set(outcome, '$.gap', 'partly applied'), outcome), '{now}'
FROM numbers CROSS JOIN releases CROSS JOIN (SELECT outcome FROM results LIMIT 1);
INSERT INTO matches (candidate_id, key_id, release_number, verdict, operation, log10_p, found_at)
SELECT candidates.id, keys.id, 1, 'match', 'addition', -99, '{now}'
FROM numbers CROSS JOIN candidates ON content_hash = hash CROSS JOIN keys WHERE n % 100 = 0;
UPDATE releases SET queued_through = (SELECT max(id) FROM contents);
"""


def publish_marked_copy(directory):
    """Write a tagged adapter to `directory`/hub, and return the path of its key."""
    write_peft(common.make_random_adapter(LAYOUT, 8), directory / "original", "/no/base")
    key_path = directory / "key"
    embed_watermark(
        directory / "original", key_path, directory / "hub/thief/copy", weights_only=True
    )
    return key_path


def create_home(home, hub_url, key_path):
    """Create a home directory with one match, and return a session of its owner."""
    key = load_key(key_path)
    other_keys = [common.generate_tag_key(key.releases[0].tag) for _ in range(KEY_COUNT - 1)]
    common.register_keys(home, [key], "Owner")
    common.register_keys(home, other_keys, "Another")
    settings = Settings(home=home, hub=hub_url)
    run_scan(settings, None, lambda _: None)
    with settings.open_registry() as registry:
        return registry.owners.begin_session(registry.owners.issue_token("Owner")[1])


def insert_results(home, result_count):
    script = INSERT_RESULTS_SQL.format(file_count=result_count // KEY_COUNT, now=format_timestamp())
    with closing(sqlite3.connect(home / "registry.sqlite")) as connection:
        connection.executescript(script)


def count_finished_tests(home):
    with closing(sqlite3.connect(home / "registry.sqlite")) as connection:
        sql = "SELECT sum(tests_total - tests_unfinished) FROM releases"
        return connection.execute(sql).fetchone()[0]


def create_environment(home):
    return os.environ | {"LORAGUARD_HOME": str(home)}


def fetch_page(connection, session, path):
    connection.request("GET", path, headers={"Cookie": f"loraguard={session}"})
    response = connection.getresponse()
    response.read()
    assert response.status == 200, path


def measure_pages(paths, urls, sessions, scan_process):
    """Return the latencies of every (path, case) in milliseconds."""
    latencies = defaultdict(list)
    for _ in range(ROUND_COUNT):
        # The cases are interleaved, so that other load on the machine affects them equally.
        for case, (name, signal_number) in CASES.items():
            scan_process.send_signal(signal_number)
            with closing(http.client.HTTPConnection(urlsplit(urls[name]).netloc)) as connection:
                for path in paths * REQUESTS_PER_ROUND:
                    seconds = common.measure_seconds(fetch_page, connection, sessions[name], path)
                    latencies[path, case].append(1000 * seconds)
    assert scan_process.poll() is None, "the scan ended before the measurement did"
    return latencies


def run_benchmark(result_count, exit_stack):
    directory = common.create_temporary_directory()
    full_home = directory / "full"
    key_path = publish_marked_copy(directory)
    hub_url = exit_stack.enter_context(common.run_server("hub", directory / "hub"))
    sessions = {
        name: create_home(directory / name, hub_url, key_path) for name in ("empty", "full")
    }
    insert_results(full_home, result_count)
    for index in range(NEW_REPO_COUNT):
        repo_directory = directory / f"hub/new/repo-{index}"
        write_peft(common.make_random_adapter(LAYOUT, 8), repo_directory, "/no/base")
    urls = {}
    for name in sessions:
        server = common.run_server("serve", environment=create_environment(directory / name))
        urls[name] = exit_stack.enter_context(server)

    initial_count = count_finished_tests(full_home)
    command = [common.COMMAND, "scan", "--hub", hub_url]
    process = subprocess.Popen(
        command, env=create_environment(full_home), stdout=subprocess.DEVNULL
    )
    exit_stack.enter_context(process)
    exit_stack.callback(process.kill)
    while count_finished_tests(full_home) == initial_count and process.poll() is None:
        time.sleep(0.2)

    key_id = load_key(key_path).id
    tests_path = f"/keys/{key_id}/tests"
    paths = ["/", "/matches/1", "/matches/1/export", "/keys", f"/keys/{key_id}", tests_path]
    paths += [f"{tests_path}?unfinished=true", "/unread", "/notifications"]
    latencies = measure_pages(paths, urls, sessions, process)
    new_count = count_finished_tests(full_home) - initial_count
    common.print_json({"tests_finished_before": initial_count, "tests_finished_during": new_count})
    for path in paths:
        metrics = {case: statistics.median(latencies[path, case]) for case in CASES}
        metrics["ratio"] = metrics["full_scanning_ms"] / metrics["empty_ms"]
        metrics = {name: round(value, 2) for name, value in metrics.items()}
        common.print_json({"page": path.replace(key_id, "KEY")} | metrics)

    process.kill()
    with Settings(home=full_home).open_registry() as registry:
        seconds = common.measure_seconds(registry.keys.delete_key, key_id)
    common.print_json({"deleting_one_key_s": round(seconds, 1)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=int, default=1_000_000)
    with ExitStack() as exit_stack:
        run_benchmark(parser.parse_args().results, exit_stack)


if __name__ == "__main__":
    main()
