"""Every file that could contain weights gets a line from `verify`, in linear time."""

import cProfile
import os
import pstats
import shutil
import tarfile

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.checkpoints import create_tagged_llama, merge_weights, run_verify
from safetensors.torch import load_file, save_file

from watermarking.detection.suspects import verify_suspect
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.keyfile import load_key

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return create_tagged_llama(tmp_path_factory.mktemp("owner"))


def write_tar(owner, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(owner.weights, WEIGHTS)


def write_zip(owner, path):
    shutil.move(shutil.make_archive(path, "zip", owner.weights.parent), path)


def write_copy(owner, path):
    shutil.copy(owner.weights, path)


def write_merged_pickle(owner, path):
    torch.save(merge_weights(owner.base, owner.marked), path)


def write_other_model(owner, path):
    save_file({f"layer{index}.weight": torch.ones(4, 4) for index in range(8)}, path)


def write_nested_pickle(owner, path):
    torch.save({"model": load_file(owner.weights)}, path)


WRITERS = {
    "backup.tar.gz": write_tar,
    "backup.zip": write_zip,
    "backup.txt": write_zip,
    "weights.dat": write_copy,
    "notes.txt": write_copy,
    "optimizer.pt": write_copy,
    "nested.pt": write_nested_pickle,
    "merged.pth": write_merged_pickle,
    "other.safetensors": write_other_model,
    "other.onnx": write_other_model,
}
MATCHING_FILES = {"weights.dat", "notes.txt", "optimizer.pt"}


@pytest.mark.parametrize("is_remote", [False, True])
def test_every_possible_weights_file_gets_one_line(cli, owner, hub, is_remote):
    directory = hub.publish("some/repo", make_random_adapter(owner.layout, 1))
    for file_name, write in WRITERS.items():
        write(owner, directory / file_name)
    (directory / "README.md").write_text("A model card. " * 1000)
    torch.save({"state": {0: {"exp_avg": torch.ones(64, 64)}}}, directory / "scheduler.pt")

    name = "some/repo" if is_remote else str(directory)
    _, rows = run_verify(cli, name, "--key", owner.key_path)
    verdicts = {row["suspect"].removeprefix(f"{name}/"): row["verdict"] for row in rows}
    assert sorted(verdicts) == sorted([WEIGHTS, *WRITERS]) and len(rows) == len(verdicts)
    assert [path for path, verdict in verdicts.items() if verdict == "no_match"] == [WEIGHTS]
    assert {verdicts[path] for path in MATCHING_FILES} == {"match"}
    assert verdicts["merged.pth"] == ("untested" if is_remote else "match")


@pytest.mark.parametrize("file_name", ["backup.zip", "other.safetensors"])
def test_directory_with_an_untested_file_is_not_cleared(cli, owner, tmp_path, file_name):
    write_peft(make_random_adapter(owner.layout, 1), tmp_path / "suspect", "a/b")
    assert run_verify(cli, tmp_path / "suspect", "--key", owner.key_path)[0] == 0
    (tmp_path / "suspect/extra").mkdir()
    WRITERS[file_name](owner, tmp_path / "suspect/extra" / file_name)
    assert run_verify(cli, tmp_path / "suspect", "--key", owner.key_path)[0] == 3


def test_misnamed_weights_in_repo_without_config_match(cli, owner, hub):
    directory = hub.publish("some/repo", make_random_adapter(owner.layout, 1))
    (directory / "adapter_config.json").unlink()
    padding = {"padding": torch.zeros(2**18)}
    save_file(load_file(owner.weights) | padding, directory / "notes.txt")
    (directory / "small.txt").write_text("Notes. " * 1000)
    exit_code, rows = run_verify(cli, "some/repo", "--key", owner.key_path)
    assert (exit_code, rows[-1]["suspect"]) == (1, "some/repo/notes.txt")
    assert not hub.list_request_paths("small.txt")


def test_verify_suspect_returns_most_severe_finding_of_directory(owner, tmp_path):
    assert verify_suspect(tmp_path, owner.key_path).verdict == "untested"
    write_peft(make_random_adapter(owner.layout, 1), tmp_path, "a/b")
    assert verify_suspect(str(tmp_path), str(owner.key_path)).verdict == "no_match"
    write_zip(owner, tmp_path / "backup.zip")
    assert verify_suspect(tmp_path, owner.key_path).verdict == "untested"
    write_merged_pickle(owner, tmp_path / "merged.pth")
    finding = verify_suspect(tmp_path, load_key(owner.key_path))
    assert (finding.verdict, finding.operation) == ("match", "addition")


def test_every_stored_variant_of_a_model_is_tested(cli, owner, tmp_path):
    directory = shutil.copytree(owner.base, tmp_path / "model")
    write_merged_pickle(owner, directory / "pytorch_model.bin")
    save_file(merge_weights(owner.base, owner.marked), directory / "model.fp16.safetensors")
    _, rows = run_verify(cli, directory, "--key", owner.key_path)
    assert {row["suspect"].removeprefix(str(directory)): row["verdict"] for row in rows} == {
        "": "no_match",
        "/model.fp16.safetensors": "match",
        "/pytorch_model.bin": "match",
    }


def test_shards_that_repeat_the_extension_are_one_model(cli, owner, tmp_path):
    weights = list(merge_weights(owner.base, owner.marked).items())
    for index in range(2):
        path = tmp_path / f"model.safetensors-0000{index + 1}-of-00002.safetensors"
        save_file(dict(weights[index::2]), path)
    _, (row,) = run_verify(cli, tmp_path, "--key", owner.key_path)
    assert (row["verdict"], row["reason"]) == ("match", None)


def test_links_and_pipes_are_reported_and_not_followed(cli, owner, tmp_path):
    directory = tmp_path / "suspect"
    write_peft(make_random_adapter(owner.layout, 1), directory, "a/b")
    (directory / "outside").symlink_to(owner.weights.parent)
    (directory / "loop").symlink_to(directory)
    os.mkfifo(directory / "pipe.safetensors")
    _, rows = run_verify(cli, directory, "--key", owner.key_path)
    assert {row["suspect"].removeprefix(f"{directory}/"): row["verdict"] for row in rows} == {
        WEIGHTS: "no_match",
        "outside": "untested",
        "pipe.safetensors": "untested",
    }


def test_call_count_is_linear_in_the_file_count(cli, owner, tmp_path):
    def count_calls(file_count):
        directory = tmp_path / str(file_count)
        directory.mkdir()
        for index in range(file_count):
            (directory / f"lora-{index}.safetensors").touch()
        with cProfile.Profile() as profile:
            _, rows = run_verify(cli, directory, "--key", owner.key_path)
        assert len(rows) == file_count
        return pstats.Stats(profile).total_calls

    count_calls(1)  # Imports would add to the first count.
    assert count_calls(400) < 5 * count_calls(100)


def test_repo_requires_one_api_call(cli, owner, hub):
    hub.copy("some/repo", owner.base)
    for seed in range(1, 4):
        hub.publish(f"some/repo/checkpoint-{seed}", make_random_adapter(owner.layout, seed))
    exit_code, rows = run_verify(cli, "some/repo", "--key", owner.key_path)
    assert len(hub.list_request_paths("/api/models/")) == 1
    assert (exit_code, len(rows)) == (0, 4)
