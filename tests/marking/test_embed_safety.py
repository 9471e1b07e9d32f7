"""`embed` loses no release, publishes no secret and ignores no option."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from threading import Barrier

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.tags import LAYOUT, make_realistic_adapter
from safetensors.torch import load_file

from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import copy_with_tensors
from watermarking.keys.keyfile import load_key, lock_key_for_release, save_key
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag
from watermarking.progress import observe_progress

WEIGHTS = "adapter_model.safetensors"
KILLED_EMBED = """
import os, signal, sys
from watermarking.marking import tagging

tagging.save_key = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
tagging.embed_tag(*sys.argv[1:])
"""


@pytest.fixture
def adapter_directory(tmp_path):
    write_peft(make_realistic_adapter(0, dict([*LAYOUT.items()][:8])), tmp_path / "original", "")
    return tmp_path / "original"


@pytest.mark.parametrize("key_exists", [False, True])
@pytest.mark.parametrize("second_path", ["keys/key", "link"])
def test_concurrent_embeds_keep_every_release_and_output(
    adapter_directory, tmp_path, key_exists, second_path
):
    key_path = tmp_path / "keys/key"
    (tmp_path / "link").symlink_to(key_path)
    if key_exists:
        embed_tag(adapter_directory, key_path, tmp_path / "earlier")
    barrier = Barrier(4)

    def run_embed(index):
        original = read_owned(adapter_directory)
        path = tmp_path / second_path if index % 2 else key_path
        barrier.wait(timeout=30)
        return embed_tag(original, path, tmp_path / f"out{index}").release

    with ThreadPoolExecutor(4) as pool:
        releases = [*pool.map(run_embed, range(4), timeout=60)]
    key = load_key(key_path)
    assert sorted(releases, key=lambda release: release.number) == [*key.releases[-4:]]
    for index, release in enumerate(releases):
        finding = Detector().examine(read_adapter(tmp_path / f"out{index}"), key)
        assert (finding.verdict, finding.release) == ("match", release.number)
    assert (tmp_path / "link").is_symlink()
    assert [*key_path.parent.iterdir()] == [key_path]


def test_waiting_embed_reports_it_and_takes_the_next_number(adapter_directory, tagged, tmp_path):
    key_path = tmp_path / "key"
    reports = SimpleQueue()
    arguments = read_owned(adapter_directory), key_path, tmp_path / "out"
    with observe_progress(reports.put), ThreadPoolExecutor(1) as pool:
        with lock_key_for_release(key_path):
            future = pool.submit(embed_tag, *arguments)
            while (report := reports.get(timeout=30)).transient:
                pass
            assert report.message.startswith("Waiting for another process")
            save_key(tagged.key, key_path)
        assert future.result(timeout=30).release.number == 2


def test_key_is_durable_before_output_appears_and_output_is_fsynced(
    adapter_directory, tmp_path, monkeypatch
):
    key_path = tmp_path / "keys/new/key"
    output_path = tmp_path / "public/out"
    synced_before, synced_after = set(), set()
    real_fsync = os.fsync

    def record_fsync(descriptor):
        if output_path.exists():
            synced_after.add(os.fstat(descriptor).st_ino)
        elif key_path.exists() or not key_path.parent.samefile(f"/dev/fd/{descriptor}"):
            synced_before.add(os.fstat(descriptor).st_ino)
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    embed_tag(adapter_directory, key_path, output_path)
    expected_paths = [key_path, *key_path.parents[:3], output_path, *output_path.iterdir()]
    assert [path for path in expected_paths if path.stat().st_ino not in synced_before] == []
    assert output_path.parent.stat().st_ino in synced_after


def test_sigkill_before_key_is_saved_leaves_no_weights_near_output(adapter_directory, tmp_path):
    for name in ("public", "temporary"):
        (tmp_path / name).mkdir()
    arguments = [adapter_directory, tmp_path / "key", tmp_path / "public/out"]
    process = subprocess.run(
        [sys.executable, "-c", KILLED_EMBED, *arguments],
        env=os.environ | {"TMPDIR": str(tmp_path / "temporary")},
        timeout=120,
        check=False,
    )
    assert process.returncode == -signal.SIGKILL
    assert [*(tmp_path / "public").iterdir()] == []
    assert embed_tag(adapter_directory, *arguments[1:]).release.number == 1


def test_copy_never_contains_the_values_that_it_replaces(adapter_directory, tmp_path):
    stored_tensors = load_file(adapter_directory / WEIGHTS)
    target = tmp_path / WEIGHTS
    replaced = {name: tensor for name, tensor in stored_tensors.items() if "lora_A" in name}

    def iterate_replacements():
        for name, tensor in replaced.items():
            content = target.read_bytes()
            assert not any(value.numpy().tobytes() in content for value in replaced.values())
            yield name, -tensor

    copy_with_tensors(read_owned(adapter_directory), iterate_replacements(), target)
    expected = stored_tensors | {name: -tensor for name, tensor in replaced.items()}
    torch.testing.assert_close(load_file(target), expected, rtol=0, atol=0)


def test_no_key_secret_or_unmarked_weights_are_copied_as_companions(adapter_directory, tmp_path):
    key_path = adapter_directory / "LICENSE.key"
    embed_tag(adapter_directory, key_path, tmp_path / "earlier")
    for name in ("LICENSE-old", "tokenizer_backup.json", "vocab.key"):
        shutil.copy(key_path, adapter_directory / name)
    (adapter_directory / "README.md").symlink_to(key_path)
    (adapter_directory / "LICENSE.txt").write_text("ab" * 32 + "\n")
    (adapter_directory / "LICENSE.env").write_text("TOKEN=1")
    shutil.copy(adapter_directory / WEIGHTS, adapter_directory / "tokenizer_run.bak")
    companions = ["LICENSE", "LICENSE-2.0.txt", "chat_template.jinja", "tokenizer.model.v3"]
    companions += ["tokenizer_config.json", "vocab.json"]
    for name in companions:
        (adapter_directory / name).write_text(json.dumps({"secret": 5}))
    embed_tag(read_owned(adapter_directory / WEIGHTS), key_path, tmp_path / "out")
    copied_names = {path.name for path in (tmp_path / "out").iterdir()}
    assert copied_names == {WEIGHTS, "adapter_config.json", *companions}


TRAINING_OPTIONS = [
    "--shadow other",
    "--preset strong",
    "--preset default",
    "--gradient-checkpointing",
]
MODEL_OPTIONS = [
    "--no-tag",
    "--data a.txt",
    "--picture-side 64",
    "--device cpu",
    "--precision 4bit",
]


@pytest.mark.parametrize(
    ("mode", "option"),
    [
        *(("--weights-only", option) for option in TRAINING_OPTIONS + MODEL_OPTIONS),
        *(("--mark-from original", option) for option in TRAINING_OPTIONS),
    ],
)
def test_option_without_effect_is_rejected(
    adapter_directory, cli, tmp_path, monkeypatch, mode, option
):
    monkeypatch.chdir(tmp_path)
    embed_tag(adapter_directory, Path("key"), Path("earlier"))
    exit_code, _, stderr_lines = cli(*f"embed original --key key --out out {mode} {option}".split())
    assert exit_code == 2 and f"takes no {option.split()[0]}" in stderr_lines[0]
    assert not Path("out").exists() and len(load_key(Path("key")).releases) == 1


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("embed original --weights-only", "--key other"),
        ("embed original --weights-only", "--out=other"),
        ("embed original --data a.txt", "--data b.txt"),
        ("train-mark ./base --yang-style a", "--yang-style b"),
    ],
)
def test_repeated_option_is_rejected(adapter_directory, cli, monkeypatch, command, option):
    monkeypatch.chdir(adapter_directory.parent)
    exit_code, _, stderr_lines = cli(*f"{command} --key key --out out {option}".split())
    assert exit_code == 2 and "takes one value, and was given 2 times" in stderr_lines[-1]
    assert [*adapter_directory.parent.iterdir()] == [adapter_directory]


def test_image_size_is_rejected_for_a_text_base(tiny_model, cli, tmp_path):
    model = tiny_model("t5")
    write_peft(
        make_random_adapter(model.get_attention_layout()),
        tmp_path / "original",
        model.identity.name,
    )
    options = ["--key", tmp_path / "key", "--out", tmp_path / "out", "--max-steps", 1]
    exit_code, _, stderr_lines = cli("embed", tmp_path / "original", *options, "--picture-side", 64)
    assert exit_code == 2 and "--picture-side is for image models" in stderr_lines[-1]
