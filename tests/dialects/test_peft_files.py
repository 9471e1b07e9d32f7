"""Reading and rewriting PEFT directories, including damaged ones."""

import json
import math
import time

import pytest
import torch
from fixtures.bases import compute_dense_updates, make_random_adapter
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import rewrite_adapter
from watermarking.errors import AdapterError

ADAPTER = make_random_adapter({"h.0.q": (6, 5), "h.0.v": (4, 5)})
WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"


@pytest.fixture
def directory(tmp_path):
    write_peft(ADAPTER, tmp_path / "adapter", "a/b")
    return tmp_path / "adapter"


def edit_tensors(directory, edit, metadata=None):
    tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS).items()}
    save_file(edit(tensors), directory / WEIGHTS, metadata)


def edit_config(directory, **options):
    (directory / CONFIG).write_text(
        json.dumps(json.loads((directory / CONFIG).read_text()) | options)
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", "base_model.model.base_model.model."),
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "module.base_model.model._orig_mod."),
        ("base_model.model.", ""),
        (".weight", ".default.weight"),
        (".weight", ".lora.weight"),
        (".lora_", "_"),
    ],
)
def test_wrapped_names_give_the_same_adapter(directory, old, new):
    edit_tensors(
        directory,
        lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()},
    )
    torch.testing.assert_close(
        compute_dense_updates(read_adapter(directory).adapter), compute_dense_updates(ADAPTER)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:-9], "truncated or damaged"),
        (lambda data: data[:5], "truncated or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (lambda data: (2).to_bytes(8, "little") + b"{}", "holds no tensors"),
    ],
)
def test_damaged_file_raises_error_with_cause(directory, content, cause):
    (directory / WEIGHTS).write_bytes(content((directory / WEIGHTS).read_bytes()))
    with pytest.raises(AdapterError, match=cause):
        read_adapter(directory)


@given(file=st.sampled_from([WEIGHTS, CONFIG]), index=st.integers(0, 500), byte=st.integers(0, 255))
def test_changed_byte_is_read_or_raises_adapter_error(tmp_path_factory, file, index, byte):
    directory = tmp_path_factory.mktemp("fuzz")
    write_peft(ADAPTER, directory, "a/b")
    data = bytearray((directory / file).read_bytes())
    data[index % len(data)] = byte
    (directory / file).write_bytes(data)
    try:
        adapter = read_adapter(directory).adapter
    except AdapterError as error:
        assert file in str(error) or "PEFT option" in str(error)
    else:
        assert 2 * len(adapter.updates) + len(adapter.ignored) == 4


def test_nan_is_zeroed_and_reported(directory):
    def insert_nan(tensors):
        tensors["base_model.model.h.0.q.lora_A.weight"][0, 0] = math.nan
        return tensors

    edit_tensors(directory, insert_nan)
    adapter = read_adapter(directory).adapter
    assert "NaN or infinite values were left out, such as in h.0.q" in adapter.skip_messages[0]
    torch.testing.assert_close(
        compute_dense_updates(adapter)["h.0.q"][:, 1:],
        compute_dense_updates(ADAPTER)["h.0.q"][:, 1:],
    )


@pytest.mark.parametrize(
    ("name", "is_reported"),
    [("score.weight", False), ("h.1.q.lora_A.weight", True), ("h.0.q.ia3_l", True)],
)
def test_every_tensor_is_applied_or_listed(directory, name, is_reported):
    edit_tensors(directory, lambda tensors: tensors | {name: torch.ones(2, 5)})
    adapter = read_adapter(directory).adapter
    assert (adapter.ignored, bool(adapter.skip_messages)) == ([name], is_reported)


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa_niter_4"}, {"layer_replication": [[0, 1]]}]
)
def test_unsupported_options_are_reported(directory, options):
    edit_config(directory, **options)
    assert next(iter(options)) in read_adapter(directory).adapter.skip_messages[0]


def test_pickle_is_read_without_running_code(directory, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    tensors = {name: tensor.clone() for name, tensor in load_file(directory / WEIGHTS).items()}
    (directory / WEIGHTS).unlink()
    torch.save(tensors, directory / "adapter_model.bin")
    torch.testing.assert_close(
        compute_dense_updates(read_adapter(directory).adapter), compute_dense_updates(ADAPTER)
    )
    torch.save(tensors | {"extra": Payload()}, directory / "adapter_model.bin")
    with pytest.raises(AdapterError, match="would run code"):
        read_adapter(directory)
    assert not (tmp_path / "ran").exists()


def test_small_pickle_with_huge_view_is_rejected(tmp_path):
    torch.save({"q.lora_A.weight": torch.zeros(1).expand(8, 2**40)}, tmp_path / "adapter_model.bin")
    with pytest.raises(AdapterError, match="over the limit"):
        read_adapter(tmp_path)


@pytest.mark.parametrize("pattern", ["(a|aa)+b", "((a{999}){999}){999}", "("])
def test_hostile_pattern_is_reported_after_timeout(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr("watermarking.dialects.peft.config.PATTERN_TIMEOUT_SECONDS", 0.2)
    write_peft(make_random_adapter({"a" * 80 + ".b.q": (2, 2)}), tmp_path, "a/b")
    edit_config(tmp_path, alpha_pattern={pattern: 1})
    start_time = time.monotonic()
    assert "alpha_pattern" in read_adapter(tmp_path).skip_messages[0]
    assert time.monotonic() - start_time < 30


def test_rewrite_changes_only_factors(directory, tmp_path):
    edit_config(directory, lora_alpha=12, a_future_option=1)
    head = {"base_model.model.score.weight": torch.ones(2, 5)}
    edit_tensors(
        directory,
        lambda tensors: {name: tensor.half() for name, tensor in tensors.items()} | head,
        {"note": "mine"},
    )
    (directory / "tokenizer.json").write_text("{}")
    (directory / "optimizer.pt").write_text("would disclose the unmarked weights")
    original = read_adapter(directory)
    output_directory = tmp_path / "marked"
    output_directory.mkdir()
    rewrite_adapter(original, -original.adapter, output_directory / WEIGHTS)

    assert {path.name for path in output_directory.iterdir()} == {WEIGHTS, CONFIG, "tokenizer.json"}
    assert (output_directory / CONFIG).read_bytes() == (directory / CONFIG).read_bytes()
    assert safe_open(output_directory / WEIGHTS, "pt").metadata() == {"note": "mine"}
    expected = {
        name: -tensor if "lora_B" in name else tensor
        for name, tensor in load_file(directory / WEIGHTS).items()
    }
    torch.testing.assert_close(load_file(output_directory / WEIGHTS), expected)
