"""The structure of every machine-readable output and stored format, against golden files.

A golden file maps each field's path to its JSON types, or to its values if it is an enum.
Outputs are obtained through the CLI, HTTP and files, so a renamed Python attribute that changes
a format fails here. To change a format on purpose, run the following and review the diff:

    UPDATE_GOLDEN=1 pytest tests/formats/test_json_outputs.py
"""

import ast
import gc
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import sys
import tarfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import httpx2
import pytest
import structlog
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from fastapi import FastAPI, Request
from fixtures.portals import run_server_command

from scanner.cli.main import main
from scanner.demo.hub.server import create_app
from scanner.evidence.claim import Claim
from scanner.http_server import serve_in_thread
from scanner.portal.api import router
from scanner.settings import Settings
from watermarking.attacks.report import AuditReport
from watermarking.keys.fingerprint import Fingerprint
from watermarking.keys.key import Key
from watermarking.results.trials import DetectionResult

ROOT = Path(__file__).parents[2]
GOLDEN_DIRECTORY = Path(__file__).with_name("golden")
TIMEOUT_SECONDS = 60
OWNER = "An Owner"
ENUM_PATH = re.compile(
    r"\.(about|availability|channel|event|family|format|kind|level|operation|protocol|reason_code"
    r"|result|state|status|test|type|verdict|version|steps\[\]\.name|releases\[\]\.tag|files\[\])$"
)
DATETIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)")
TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def assert_matches_golden(name, actual):
    path = GOLDEN_DIRECTORY / f"{name}.json"
    text = json.dumps(actual, indent=1, sort_keys=True) + "\n"
    if os.environ.get("UPDATE_GOLDEN") == "1":
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8"), f"the format differs from {path.name}"


def merge_fields(fields):
    """Return the union of the descriptions for each path in `fields`, a sequence of pairs."""
    descriptions = defaultdict(set)
    for path, description in fields:
        descriptions[path].add(description)
    return {path: " | ".join(sorted(union)) for path, union in descriptions.items()}


def walk_value(value, path="$"):
    """Yield each path in `value` with its description. Module and file names become `*`."""
    if isinstance(value, str | int) and ENUM_PATH.search(path):
        yield path, re.sub("[0-9a-f]{16,}", "{hex}", repr(value))
    elif isinstance(value, str) and (match := DATETIME.fullmatch(value)):
        yield path, f"datetime {match[1]}"
    else:
        yield path, TYPE_NAMES[type(value)]
    if isinstance(value, dict):
        for name, child in value.items():
            yield from walk_value(child, f"{path}.{'*' if '.' in name else name}")
    elif isinstance(value, list):
        for child in value:
            yield from walk_value(child, f"{path}[]")


def describe_documents(*documents):
    assert documents
    return merge_fields(field for document in documents for field in walk_value(document))


def describe_groups(documents, field_name):
    """Describe `documents` separately for each value of their field `field_name`."""
    groups = defaultdict(list)
    for document in documents:
        groups[document[field_name]].append(document)
    return {value: describe_documents(*group) for value, group in groups.items()}


def walk_schema(node, definitions, path="$"):
    """Yield each path in a JSON schema with its description, omitting Python class names."""
    if "$ref" in node:
        yield from walk_schema(definitions[node["$ref"].split("/")[-1]], definitions, path)
    elif "const" in node or "enum" in node:
        yield from ((path, repr(value)) for value in node.get("enum") or [node["const"]])
    elif "type" in node:
        yield path, node["type"]
    children = [(path, child) for child in node.get("anyOf", []) + node.get("oneOf", [])]
    children += [(f"{path}.{name}", child) for name, child in node.get("properties", {}).items()]
    children += [
        (f"{path}[]", child) for child in [node.get("items"), *node.get("prefixItems", [])]
    ]
    children.append((f"{path}.*", node.get("additionalProperties")))
    for child_path, child in children:
        if isinstance(child, dict):
            yield from walk_schema(child, definitions, child_path)


def run_cli(*arguments, exit_code=0, stdout=None):
    """Run the entry point in this process, and return its stdout."""
    stdout = stdout or io.StringIO()
    stderr = io.StringIO()
    with (
        patch.object(sys, "argv", ["loraguard", *map(str, arguments)]),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    gc.unfreeze()
    assert exit_info.value.code == exit_code, stdout.getvalue() + stderr.getvalue()
    return stdout.getvalue()


def run_json_cli(*arguments, exit_code=0):
    return parse_json_lines(run_cli(*arguments, "--json", exit_code=exit_code))


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_daemon_once():
    """Run the daemon for one scan. Return its log lines and its /healthz and /metrics responses."""
    stdout = io.StringIO()
    exited = threading.Event()

    def query_monitor_and_stop():
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while "notification sent" not in stdout.getvalue():
                assert '"level": "error"' not in stdout.getvalue(), stdout.getvalue()
                assert time.monotonic() < deadline and not exited.wait(0.05), stdout.getvalue()
            url = json.loads(stdout.getvalue().splitlines()[0])["url"]
            return httpx2.get(f"{url}/healthz"), httpx2.get(f"{url}/metrics")
        finally:
            if not exited.is_set():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with ExitStack() as stack:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
        stack.callback(structlog.configure, **structlog.get_config())
        responses = stack.enter_context(ThreadPoolExecutor(1)).submit(query_monitor_and_stop)
        stack.callback(exited.set)
        run_cli("daemon", "--monitor-port", 0, stdout=stdout)
    return parse_json_lines(stdout.getvalue()), *responses.result(TIMEOUT_SECONDS)


@contextmanager
def serve_portal():
    """Yield an API client for a `loraguard serve` process."""
    headers = {"Authorization": f"Bearer {run_cli('token', 'issue', OWNER).strip()}"}
    options = {"headers": headers, "timeout": TIMEOUT_SECONDS}
    with (
        run_server_command("serve") as url,
        httpx2.Client(base_url=f"{url}/api/v1", **options) as client,
    ):
        yield client


def serve_webhook(requests):
    app = FastAPI()

    @app.post("/")
    async def record_request(request: Request):
        requests.append((await request.json(), request.headers))

    return serve_in_thread(app)


def populate_hub(hub_directory, demo, second_key):
    """Publish copies (one matches two keys), and innocent, gated, corrupt and skipped files."""
    options = "--key", second_key, "--out", hub_directory / "thief/copied", "--weights-only"
    run_cli("embed", demo.directory / "marked", *options)
    for repo in ("thief/negated", "innocent/swapper", "innocent/shopping", "innocent/questions"):
        shutil.copytree(demo.directory / "hub" / repo, hub_directory / repo)
    shutil.copytree(demo.directory / "original", hub_directory / "thief/unmarked")
    (hub_directory / "thief/unmarked/export").mkdir()
    (hub_directory / "thief/unmarked/export/lora.onnx").write_bytes(b"unsupported")
    (hub_directory / "innocent/shopping/adapter_model.safetensors").write_bytes(b"corrupt")
    (hub_directory / "innocent/questions/.hub.json").write_text('{"gated": true}')


@pytest.fixture(scope="module")
def scenario(demo, tmp_path_factory):
    """Two keys and a fingerprint, one scan by the daemon, one report, and a running portal."""
    directory = tmp_path_factory.mktemp("formats")
    second_key = directory / "second.key"
    webhook_requests = []
    with pytest.MonkeyPatch.context() as monkeypatch, ExitStack() as stack:
        for name in [name for name in os.environ if name.startswith("LORAGUARD_")]:
            monkeypatch.delenv(name)
        (directory / "hub").mkdir()
        environment = {
            "LORAGUARD_HOME": str(directory / "home"),
            "LORAGUARD_HUB": stack.enter_context(serve_in_thread(create_app(directory / "hub"))),
            "LORAGUARD_WEBHOOK_NETWORKS": '["127.0.0.1/32"]',
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        populate_hub(directory / "hub", demo, second_key)
        work = "--title", "A Work", "--url", "https://example.org/work", "--licence", "mit"
        run_cli("register", demo.key_path, "--owner", OWNER, *work, "--parent", "A Parent")
        run_cli("register", second_key, "--owner", "Another Owner")
        unmarked = "--unmarked", demo.directory / "original", "--published", "2020-01-01"
        run_cli("register", *unmarked, "--owner", OWNER)
        client = stack.enter_context(serve_portal())
        webhook = {"address": stack.enter_context(serve_webhook(webhook_requests))}
        webhook_response = client.put("/notifications/webhook", json=webhook)
        log_lines, health, metrics = run_daemon_once()
        matches = run_json_cli("matches")
        (match,) = (
            row
            for row in matches
            if (row["repo"], row["owner"], row["verdict"]) == ("thief/copied", OWNER, "match")
        )
        run_cli("report", match["id"], "--out", directory / "evidence")
        yield SimpleNamespace(
            directory=directory,
            environment=environment,
            key=demo.key_path,
            second_key=second_key,
            client=client,
            webhook_response=webhook_response,
            webhook_requests=webhook_requests,
            log_lines=log_lines,
            health=health,
            metrics=metrics,
            matches=matches,
            match=match,
        )


@pytest.fixture
def scenario_environment(scenario, monkeypatch):
    for name, value in scenario.environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def database(scenario):
    with closing(sqlite3.connect(scenario.directory / "home/registry.sqlite")) as connection:
        yield connection


def test_verify_with_one_key(scenario):
    repos = "thief/negated", "innocent/swapper", "innocent/shopping"
    suspects = [scenario.directory / "hub" / repo for repo in repos]
    rows = run_json_cli("verify", *suspects, "--key", scenario.key, exit_code=1)
    assert_matches_golden("verify_one_key", describe_groups(rows, "verdict"))


def test_verify_with_several_keys(scenario):
    keys = "--key", scenario.key, "--key", scenario.second_key
    rows = run_json_cli("verify", scenario.directory / "hub/thief/copied", *keys, exit_code=1)
    assert_matches_golden("verify_several_keys", describe_documents(*rows))


def test_verify_with_endpoint(scenario):
    app = FastAPI()
    app.get("/v1/models")(lambda: {"data": [{"id": "model"}]})
    choice = {"text": "A typical answer.", "finish_reason": "stop"}
    app.post("/v1/completions")(lambda: {"choices": [choice]})
    with serve_in_thread(app) as url:
        rows = run_json_cli("verify", "--endpoint", url, "--key", scenario.key)
    assert_matches_golden("verify_endpoint", describe_documents(*rows))


def test_matches(scenario):
    assert_matches_golden("matches", describe_groups(scenario.matches, "verdict"))


def test_status(scenario_environment):
    assert_matches_golden("status", describe_documents(*run_json_cli("status")))


def test_check(scenario, scenario_environment, demo, tmp_path):
    (tmp_path / "evidence.json").write_text("{}")
    valid = run_json_cli("check", scenario.directory / "evidence", "--base", demo.base)
    invalid = run_json_cli("check", tmp_path, exit_code=1)
    assert_matches_golden("check", describe_groups(valid + invalid, "result"))


def test_audit(scenario, tmp_path):
    adapter = scenario.directory / "hub/thief/copied"
    run_cli("audit", adapter, "--key", scenario.second_key, "--quick", "--out", tmp_path / "audit")
    fields = describe_documents(json.loads((tmp_path / "audit/audit.json").read_bytes()))
    del fields["$.results[].verdict"]  # The values depend on the random key. See schema_audit.
    assert_matches_golden("audit", fields)


def test_daemon_log_lines(scenario):
    assert_matches_golden("daemon_log", describe_groups(scenario.log_lines, "event"))


def test_log_events_in_source():
    """Covers the events of failure paths, which the scenario does not reach."""
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("scanner/**/*.py")]
    trees = [ast.parse(source) for source in sources if "structlog.get_logger" in source]
    events = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Call(
                func=ast.Attribute(attr="info" | "warning" | "error" as level),
                args=[ast.Constant(value=event)],
            ):
                names = sorted(keyword.arg for keyword in node.keywords if keyword.arg)
                events[f"{level}: {event}"] = names
    events["info: scan finished"].clear()  # test_daemon_log_lines pins its fields.
    assert_matches_golden("log_events", events)


def test_daemon_metrics_and_health(scenario):
    text = scenario.metrics.text
    actual = {
        "types": dict(re.findall(r"^# TYPE (loraguard_\w+) (\w+)", text, re.MULTILINE)),
        "series": sorted(re.findall(r"^loraguard_\S+", text, re.MULTILINE)),
        "healthz": scenario.health.json(),
    }
    assert_matches_golden("daemon_monitor", actual)


def test_webhook_request(scenario):
    bodies, headers = zip(*scenario.webhook_requests, strict=True)
    header_names = sorted(name for name in headers[0] if name.startswith("webhook-"))
    assert_matches_golden("webhook", {"body": describe_documents(*bodies), "headers": header_names})


def test_key_files(scenario):
    paths = {"triggers_and_tag": scenario.key, "tag_only": scenario.second_key}
    actual = {
        name: describe_documents(json.loads(path.read_bytes())) for name, path in paths.items()
    }
    assert_matches_golden("key_file", actual)


def test_encrypted_keys_and_fingerprint(scenario, database):
    cipher = AESGCM(bytes.fromhex((scenario.directory / "home/vault.key").read_text()))
    documents = [
        json.loads(cipher.decrypt(blob[1:13], blob[13:], key_id.encode()))
        for key_id, blob in database.execute("SELECT id, sealed FROM keys")
    ]
    assert_matches_golden("stored_keys", describe_groups(documents, "format"))


def test_evidence(scenario):
    directory = scenario.directory / "evidence"
    actual = {
        "files": sorted(path.name for path in directory.iterdir()),
        "evidence.json": describe_documents(json.loads((directory / "evidence.json").read_bytes())),
    }
    assert_matches_golden("evidence", actual)


def test_stored_results(database):
    rows = database.execute("SELECT outcome FROM results WHERE outcome IS NOT NULL")
    documents = [json.loads(result_json) for (result_json,) in rows]
    groups = describe_groups(documents, "test")
    for test_name in ("tag", "triggers"):
        # For an innocent file the value depends on the random key. See schema_result.
        del groups[test_name]["$.trials[].operation"]
    assert_matches_golden("stored_results", groups)


def test_sqlite_schema(database):
    rows = database.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
    actual = {
        "objects": {name: [line.strip() for line in sql.splitlines()] for name, sql in rows},
        "user_version": database.execute("PRAGMA user_version").fetchone()[0],
    }
    assert_matches_golden("sqlite_schema", actual)


def test_backup_members(scenario, scenario_environment, tmp_path):
    (scenario.directory / "home/loraguard.toml").touch()
    run_cli("backup", tmp_path / "backup.tar")
    with tarfile.open(tmp_path / "backup.tar") as archive:
        names = {re.sub("[0-9a-f]{64}", "{hash}", name) for name in archive.getnames()}
    assert_matches_golden("backup_members", sorted(names))


def describe_response(response):
    is_json = response.content and response.headers["content-type"] == "application/json"
    body = describe_documents(response.json()) if is_json else None
    return {"status": response.status_code, "body": body}


def test_api_routes(scenario, demo, tmp_path):
    default_parameters = {"key_id": scenario.match["key_id"], "match_id": scenario.match["id"]}
    actual = {"PUT /notifications/webhook": describe_response(scenario.webhook_response)}

    def record_response(route, body=None, **parameters):
        method, path = route.split()
        path = path.format(**default_parameters | parameters)
        response = scenario.client.request(method, path, json=body)
        actual[route] = describe_response(response)
        return response

    for path in (
        "/account",
        "/keys",
        "/keys/{key_id}",
        "/keys/{key_id}/tests",
        "/keys/{key_id}/tests?unfinished=true&before=1",
        "/unread",
        "/unread?kind=unreadable",
        "/unread?kind=skipped",
        "/unread/counts",
        "/matches",
        "/matches?status=new&allowed=true&before=1",
        "/matches/{match_id}",
        "/matches/{match_id}/export",
        "/matches/{match_id}/export?triggers_only=true",
        "/matches/999999",
        "/notifications",
    ):
        record_response(f"GET {path}")
    record_response(
        "GET /matches/{match_id}/files/{name}", name="suspect/adapter_model.safetensors"
    )
    record_response("PUT /notifications/email", {"address": ""})
    record_response("PATCH /keys/{key_id}", {"work": {"title": "A Title"}, "allow": ["licensee"]})
    record_response("PATCH /matches/{match_id}", {"status": "new"})
    options = "--key", tmp_path / "key", "--out", tmp_path / "marked", "--weights-only"
    run_cli("embed", demo.directory / "original", *options)
    registration = {"key": json.loads((tmp_path / "key").read_bytes()), "work": {}, "allow": []}
    key_details = record_response("POST /keys", registration).json()
    record_response("DELETE /keys/{key_id}", key_id=key_details["key"]["id"])
    export_options = {
        "inconclusive": True,
        "triggers_only": False,
        "last_packet": True,
        "removed": False,
    }
    record_response("POST /matches/{match_id}/export", export_options)
    assert_matches_golden("api", actual)

    declared_routes = [
        f"{method} {route.path.removeprefix('/api/v1')}"
        for route in router.routes
        for method in route.methods
    ]
    parameter_pattern = re.compile(r"\{.*?\}")
    tested_routes = {parameter_pattern.sub("*", route) for route in actual}
    assert {parameter_pattern.sub("*", route) for route in declared_routes} <= tested_routes


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("audit", AuditReport),
        ("evidence_claim", Claim),
        ("fingerprint", Fingerprint),
        ("key", Key),
        ("result", DetectionResult),
        ("settings", Settings),
    ],
)
def test_model_schema(name, model):
    """Covers the optional fields and enum values that the scenario lacks, such as image fields."""
    schema = model.model_json_schema()
    fields = merge_fields(walk_schema(schema, schema.get("$defs", {})))
    assert_matches_golden(f"schema_{name}", fields)


def list_command_options(*command):
    """Return the option names in the help of `command` and of each of its subcommands."""
    options, _, subcommands = run_cli(*command, "--help").partition("\nCommands:\n")
    declarations = re.findall(r"^  (-\S+(?:(?:, | / )-\S+)*)", options, re.MULTILINE)
    names = {" ".join(["loraguard", *command]): sorted(declarations)}
    for subcommand in re.findall(r"^  (\S+)", subcommands, re.MULTILINE):
        names |= list_command_options(*command, subcommand)
    return names


def test_command_options():
    assert_matches_golden("command_options", list_command_options())
