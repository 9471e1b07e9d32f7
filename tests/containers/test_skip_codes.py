"""Every file that could contain weights is read, or is skipped with the correct code."""

import base64
import gzip
import io
import pickle
import random
import tarfile
import zipfile

import pytest
import torch
from fixtures.dialects import make_factors
from fixtures.hostile_files import serialize_with_torch
from safetensors.torch import save

from watermarking.containers.sniffing import SNIFF_BYTES, open_container, require_container
from watermarking.containers.source import ByteSource
from watermarking.dialects.filenames import (
    classify_paths,
    is_small_trainer_state,
    may_contain_weights,
)
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, SkipCode, get_skip_reason

DOWN, UP = make_factors(0, 2**14, 2**14)
LORA = {"h.0.q.lora_A.weight": DOWN, "h.0.q.lora_B.weight": UP}
MODEL = {f"h.{index}.q.weight": torch.ones(128, 128) for index in range(4)}


def build_zip(data, compression):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr("lora/adapter_model.safetensors", data)
    return buffer.getvalue()


def build_tar(data):
    buffer, member = io.BytesIO(), tarfile.TarInfo("adapter_model.safetensors")
    member.size = len(data)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


SKIPPED_BY_PREFIX = {
    "zip": (build_zip(save(LORA), zipfile.ZIP_STORED), "archive"),
    "compressed-zip": (build_zip(save(LORA), zipfile.ZIP_DEFLATED), "archive"),
    "tar": (build_tar(save(LORA)), "archive"),
    "gzip": (gzip.compress(save(LORA)), "archive"),
    "7z": (b"7z\xbc\xaf\x27\x1c" + bytes(99), "archive"),
    "pickled-model": (serialize_with_torch(MODEL), "checkpoint"),
    "gguf-model": (b"GGUF\x03" + bytes(99), "checkpoint"),
    "hdf5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "unsupported"),
    "long-text": (b"0.5," * SNIFF_BYTES, "unsupported"),
    "base64": (base64.encodebytes(save(LORA)), "unsupported"),
    "json": (b'{"weights": {' + b'"a": 0.5, ' * SNIFF_BYTES, "unsupported"),
    "long-log": (b"[12:00] step 1: loss 0.5\b\r\n" * 10_000, "not_weights"),
    "job-output": (b"progress\b\x01 done\n", "not_weights"),
    "table": (b"PK\tvalue\n", "not_weights"),
    "text": (b"notes on training\n", "not_weights"),
    "image": (b"\x89PNG\r\n\x1a\n" + bytes(99), "not_weights"),
    "lfs-pointer": (b"version https://git-lfs.github.com/spec/v1\n", "unreadable"),
}
SKIPPED_WHEN_OPENED = {
    "small-zip": (build_zip(b"weights", zipfile.ZIP_STORED), "archive"),
    "model": (save(MODEL), "checkpoint"),
    "embedding": (save({"emb_params": DOWN}), "no_lora_factors"),
    "ia3": (save({"h.0.q.ia3_l": DOWN}), "unsupported"),
    "plain-pickle": (pickle.dumps({"rank": 2}), "unsupported"),
    "truncated": (save(LORA)[:-1], "unreadable"),
    "random": (random.Random(0).randbytes(9999), "unreadable"),
    "rank": (save(dict(zip(LORA, make_factors(0, 1, 1, rank=5000), strict=True))), "too_large"),
}


@pytest.mark.parametrize("kind", SKIPPED_BY_PREFIX | SKIPPED_WHEN_OPENED)
def test_content_determines_skip_code(tmp_path, kind):
    data, expected_code = (SKIPPED_BY_PREFIX | SKIPPED_WHEN_OPENED)[kind]
    (tmp_path / "style.safetensors").write_bytes(data)
    with pytest.raises(AdapterError) as raised:
        read_adapter(tmp_path / "style.safetensors")
    assert get_skip_reason(raised.value).code == expected_code


@pytest.mark.parametrize("kind", SKIPPED_BY_PREFIX)
def test_first_bytes_give_the_same_skip_code(kind):
    data, expected_code = SKIPPED_BY_PREFIX[kind]
    with pytest.raises(AdapterError) as raised:
        require_container("style.safetensors", data[:SNIFF_BYTES])
    assert raised.value.code == expected_code


def test_safetensors_trailing_bytes_are_reported(tmp_path):
    (tmp_path / "padded").write_bytes(save(LORA) + b"padding")
    (tmp_path / "plain").write_bytes(save(LORA))
    plain, padded = read_adapter(tmp_path / "plain"), read_adapter(tmp_path / "padded")
    assert padded.adapter.updates["h.0.q"].up.equal(UP)
    assert (plain.skip_messages, padded.skip_messages) == (
        [],
        ["7 bytes after its last tensor were not read"],
    )


@pytest.mark.parametrize("file_name", ["weights.dat", "weights", "notes.txt", "optimizer.pt"])
def test_weights_under_any_name_beside_a_config_are_read(tmp_path, file_name):
    (tmp_path / file_name).write_bytes(save(LORA))
    for name in ("adapter_config.json", "tokenizer.json", "README.md"):
        (tmp_path / name).write_text("{}")
    assert list(read_adapter(tmp_path).layout) == ["h.0.q"]


def test_classify_paths_partitions_all_paths():
    candidates = [
        "peft/adapter_model.safetensors",
        "peft/backup.zip",
        "peft/extra",
        "peft/real.safetensors.txt",
        "split/adapter_model-00001-of-00002.safetensors",
        "style.SAFETENSORS",
        "style.safetensors.bak",
        "style.safetensors.txt",
        "unindexed/model-00001-of-00002.safetensors",
    ]
    skipped = {
        "loras.tar.gz": SkipCode.ARCHIVE,
        "loras.7z.001": SkipCode.ARCHIVE,
        "style.safetensors.zip": SkipCode.ARCHIVE,
        "qwen/model.safetensors-00001-of-00004.safetensors": SkipCode.CHECKPOINT,
        "qwen/model-00001-of-00002.safetensors": SkipCode.CHECKPOINT,
        "onnx/model.onnx": SkipCode.UNSUPPORTED,
        "adapters.npz": SkipCode.UNSUPPORTED,
        "flax_model.msgpack": SkipCode.UNSUPPORTED,
    }
    ignored = [
        ".gitattributes",
        "peft/adapter_config.json",
        "peft/optimizer.pt",
        "peft/sample.png",
        "peft/tokenizer.model",
        "qwen/model.safetensors.index.json",
        "split/adapter_model.safetensors.index.json",
    ]
    result = classify_paths([*candidates, *skipped, *ignored])
    assert (result.candidates, result.ignored) == (candidates, ignored)
    assert {path: reason.code for path, reason in result.skipped.items()} == skipped


def test_likely_models_are_skipped_with_a_reason():
    paths = ["config.json", "model.safetensors", "my-lora.safetensors", "q4/model.gguf"]
    result = classify_paths(paths, skip_likely_models=True)
    assert result.candidates == ["my-lora.safetensors"]
    assert {path: reason.code for path, reason in result.skipped.items()} == {
        "model.safetensors": SkipCode.CHECKPOINT,
        "q4/model.gguf": SkipCode.CHECKPOINT,
    }


def test_trainer_state_beside_config_is_candidate_when_included():
    paths = ["a/adapter_config.json", "a/adapter_model.bin", "a/optimizer.pt", "b/optimizer.pt"]
    assert classify_paths(paths, include_trainer_state=True).candidates == paths[1:3]
    assert is_small_trainer_state("a/training_args.bin", 6000)
    assert not is_small_trainer_state("a/training_args.bin", 2**20)
    assert not is_small_trainer_state("a/adapter_model.bin", 6000)


def test_optimizer_state_is_untested_only_under_a_weights_name(tmp_path):
    state = {index: {"exp_avg": torch.ones(8, 8)} for index in range(8)}
    torch.save({"state": state}, tmp_path / "optimizer.pt")
    with pytest.raises(AdapterError) as raised:
        read_adapter(str(tmp_path / "optimizer.pt"))
    reason = get_skip_reason(raised.value)
    assert not may_contain_weights("a/optimizer.pt", reason)
    assert may_contain_weights("a/style.pt", reason)


def test_remote_container_is_read_by_range_or_rejected():
    def open_remote(data):
        file = ByteSource("model", len(data), lambda start, stop: bytearray(data[start:stop]))
        return open_container(file, allow_model=True)

    torch.testing.assert_close(open_remote(save(MODEL)).read_tensors(MODEL), MODEL)
    with pytest.raises(AdapterError, match="cannot be read in parts"):
        open_remote(serialize_with_torch(MODEL))
