"""Exit codes, error messages, help and import cost of the commands."""

import json
import math
import subprocess
import sys

import pytest
import typer
from fixtures.bases import make_random_adapter

from scanner.cli.main import COMMANDS, create_app
from watermarking.dialects.peft.writer import write_peft

WEIGHTS_FILE = "adapter_model.safetensors"


def test_verify_accepts_files_directories_and_hub_ids(demo, hub, cli):
    hub.publish("thief/negated", -demo.marked)
    suspects = [
        demo.directory / "marked" / WEIGHTS_FILE,
        demo.directory / "original",
        "thief/negated",
        "no/such",
    ]
    exit_code, stdout, _ = cli("verify", *suspects, "--key", demo.key_path, "--json")
    rows = [json.loads(line) for line in stdout]
    assert exit_code == 1
    assert [row["suspect"] for row in rows] == list(map(str, suspects))
    assert [(row["verdict"], row["operation"]) for row in rows] == [
        ("match", "addition"),
        ("no_match", None),
        ("match", "negation"),
        ("untested", None),
    ]
    tests = rows[0]["tests"]
    assert tests["tag"]["log10_p"] == rows[0]["log10_p"] < tests["triggers"]["log10_p"] < -100
    for test_name in tests:
        options = ["--key", demo.key_path, "--json", "--only", test_name]
        _, (line,), _ = cli("verify", suspects[0], *options)
        assert json.loads(line)["tests"] == {test_name: tests[test_name]}
    assert cli("verify", demo.directory / "original", "--key", demo.key_path)[0] == 0


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("missing", "does not exist"),
        ("empty", "is empty"),
        ("truncated", "truncated"),
        ("wrong base", "does not fit the base"),
        ("all NaN", "NaN"),
    ],
)
def test_invalid_adapter_prints_one_line_and_writes_nothing(
    demo, cli, tmp_path, fault, expected_message
):
    directory = tmp_path / "adapter"
    invalid_adapters = {
        "wrong base": make_random_adapter({"h.0.q": (4, 4)}),
        "all NaN": demo.original * math.nan,
    }
    if fault != "missing":
        write_peft(invalid_adapters.get(fault, demo.original), directory, demo.base)
        byte_count = {"empty": 0, "truncated": 9000}.get(fault)
        (directory / WEIGHTS_FILE).write_bytes((directory / WEIGHTS_FILE).read_bytes()[:byte_count])

    exit_code, (line,), stderr = cli("verify", directory, "--key", demo.key_path)
    assert (exit_code, stderr) == (3, [])
    assert line.startswith("untested") and expected_message in line

    exit_code, stdout, (line,) = cli(
        "embed", directory, "--key", tmp_path / "key", "--out", tmp_path / "out"
    )
    assert (exit_code, stdout) == (2, [])
    assert line.startswith("error: ") and expected_message in line
    assert not (tmp_path / "key").exists() and not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["verify", "register", "embed"])
def test_corrupt_key_prints_one_line_and_is_not_modified(demo, cli, tmp_path, command):
    key = tmp_path / "key"
    corrupt_text = demo.key_path.read_text().replace(demo.key.secret, demo.key.secret[::-1])
    key.write_text(corrupt_text)
    arguments = {
        "verify": [demo.directory / "marked", "--key", key],
        "register": [key, "--owner", "An Owner"],
        "embed": [demo.directory / "original", "--key", key, "--out", tmp_path / "out"],
    }
    exit_code, stdout, (line,) = cli(command, *arguments[command])
    assert (exit_code, stdout) == (2, [])
    assert "is damaged" in line and demo.key.secret[::-1] not in line
    assert key.read_text() == corrupt_text


def test_embed_rejects_existing_output_and_key_inside_output(demo, cli, tmp_path):
    original = demo.directory / "original"
    exit_code, _, (line,) = cli("embed", original, "--key", tmp_path / "key", "--out", original)
    assert exit_code == 2 and "will not be overwritten" in line
    exit_code, _, (line,) = cli(
        "embed", original, "--key", tmp_path / "out/key", "--out", tmp_path / "out"
    )
    assert exit_code == 2 and "would be published" in line


def test_unexpected_error_does_not_exit_with_match_code(tagged, cli, monkeypatch):
    monkeypatch.setattr("scanner.verification.verify_suspects", lambda *_: 1 / 0)
    exit_code, _, (line,) = cli("verify", "x", "--key", tagged.key_path)
    assert exit_code == 2 and "ZeroDivisionError" in line


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["scan"], "no key is registered"),
        (["scan", "--device", "gpu"], "unknown device"),
        (["scan", "--hub", "example"], "http://"),
        (["scan", "--hub", "http://me:secret@127.0.0.1:1"], "no login"),
        (["report", "7", "--out", "unused"], "no match with the id 7"),
        (["hub", "/no/such/directory"], "not a directory"),
    ],
)
def test_usage_error_prints_one_line(cli, arguments, expected_message):
    exit_code, _, (line,) = cli(*arguments)
    assert exit_code == 2 and expected_message in line and "secret" not in line


@pytest.mark.parametrize("name", COMMANDS)
def test_command_prints_help(cli, name):
    exit_code, lines, _ = cli(name, "--help")
    assert exit_code == 0 and f" {name} " in lines[0]


def test_every_parameter_has_help_text():
    commands = list(typer.main.get_command(create_app(COMMANDS)).commands.values())
    commands += [child for group in commands for child in getattr(group, "commands", {}).values()]
    parameters = [(command.name, parameter) for command in commands for parameter in command.params]
    assert parameters
    assert not [(name, parameter.name) for name, parameter in parameters if not parameter.help]


def test_fast_commands_import_no_slow_library(cli, tagged):
    cli("status")  # Creates the database, whose migrations import sqlite_utils.
    register = ["register", str(tagged.key_path), "--owner", "An Owner"]
    script = f"""
import sys
from scanner.cli.main import main

for arguments in (["--help"], ["embed", "--help"], ["status"], ["matches"], {register}):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as error:
        assert not error.code, arguments
    assert not sys.modules.keys() & {{"torch", "numpy", "sqlite_utils", "rich"}}, arguments
"""
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
