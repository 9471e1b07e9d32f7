"""Pickles are read as `torch.load` reads them, with their tensors at any depth."""

import argparse
import io
import zipfile
from collections import OrderedDict

import pytest
import torch
from fixtures.dialects import make_factors
from fixtures.hostile_files import serialize_with_torch
from safetensors.torch import load_file

from watermarking.containers.sniffing import open_container
from watermarking.detection.detector import Detector
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError
from watermarking.marking.owner import read_owned

DOWN, UP = make_factors(0, 5, 3)
TENSORS = {"base_model.model.h.0.q.lora_A.weight": DOWN, "base_model.model.h.0.q.lora_B.weight": UP}
OPTIMIZER = {"state": {0: {"step": torch.tensor(1.0), "exp_avg": DOWN, "exp_avg_sq": DOWN}}}


def compress_members(data):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source,
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in sorted(source.namelist()):
            target.writestr(name, source.read(name))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "serialize",
    [
        serialize_with_torch,
        lambda value: serialize_with_torch(value, pickle_protocol=5),
        lambda value: serialize_with_torch(value, _use_new_zipfile_serialization=False),
        lambda value: compress_members(serialize_with_torch(value)),
    ],
    ids=["zip", "protocol-5", "legacy", "compressed"],
)
def test_tensors_equal_those_that_were_saved(tmp_path, serialize):
    matrix = torch.arange(24.0).view(4, 6)
    with_attribute = matrix.clone()
    with_attribute.note = "saved in its state"
    dtypes = (torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.int8)
    expected = OrderedDict(
        matrix=matrix,
        transposed=matrix.T,
        sliced=matrix[1:3, 2::2],
        scalar=matrix[2, 2],
        empty=torch.empty(0, 3),
        parameter=torch.nn.Parameter(matrix + 1),
        with_attribute=with_attribute,
        **{str(dtype): matrix.to(dtype) for dtype in dtypes},
    )
    (tmp_path / "a.bin").write_bytes(serialize(expected))
    source = open_container(tmp_path / "a.bin")
    torch.testing.assert_close(source.read_tensors(source.infos), expected, rtol=0, atol=0)
    assert source.contains_only_tensors


@pytest.mark.parametrize(
    "saved",
    [
        {"model": TENSORS},
        {"module": TENSORS},
        {"state_dict": TENSORS, "hyper_parameters": argparse.Namespace(rank=2)},
        {"optimizer": OPTIMIZER, "model_state_dict": TENSORS, "loss": torch.tensor(0.5)},
        {"run": [{"best": {"weights": TENSORS}}]},
        {"h": {"0": {"q": {"lora_A.weight": DOWN, "lora_B.weight": UP}}}},
    ],
)
def test_nested_pickle_is_read_and_not_rewritten(tmp_path, saved):
    torch.save(saved, tmp_path / "a.pt")
    file = read_adapter(tmp_path / "a.pt")
    assert (file.layout, file.skip_messages) == ({"h.0.q": (5, 3)}, [])
    update = file.adapter.updates["h.0.q"]
    assert update.down.equal(DOWN) and update.up.equal(UP)
    with pytest.raises(AdapterError, match="holds more than tensors"):
        read_owned(tmp_path / "a.pt")


def test_text_encoder_preserves_component_name(tmp_path):
    tensors = {"encoder.layers.0.q.lora_A.weight": DOWN, "encoder.layers.0.q.lora_B.weight": UP}
    torch.save({"text_encoder_2": tensors}, tmp_path / "a.pt")
    assert list(read_adapter(tmp_path / "a.pt").layout) == ["text_encoder_2.encoder.layers.0.q"]


@pytest.mark.parametrize("is_decoy_nested", [False, True])
def test_zeroed_state_dict_does_not_hide_a_marked_one(tagged, tmp_path, is_decoy_nested):
    marked = load_file(tagged.directory / "marked/adapter_model.safetensors")
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in marked.items()}
    saved = marked | {"state_dict": zeroed} if is_decoy_nested else zeroed | {"ema": marked}
    torch.save(saved, tmp_path / "a.pt")
    assert Detector().examine(read_adapter(tmp_path / "a.pt"), tagged.key).verdict == "match"


@pytest.mark.parametrize(
    "unread_object",
    [
        [[[[[[[[[DOWN.clone()]]]]]]]]],
        argparse.Namespace(weights=DOWN.clone()),
        DOWN.to_sparse(),
        DOWN.numpy(),
    ],
    ids=["too-deep", "attribute", "sparse", "numpy"],
)
def test_unread_pickle_objects_are_reported(tmp_path, unread_object):
    torch.save(TENSORS | {"extra": unread_object}, tmp_path / "a.pt")
    (message,) = read_adapter(tmp_path / "a.pt").skip_messages
    assert "could hold weights and were not read" in message


def test_zip_with_two_pickles_of_one_name_is_unreadable(tmp_path):
    torch.save(TENSORS, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt", "a") as archive:
        archive.writestr("a/DATA.pkl", archive.read("a/data.pkl"))
    with pytest.raises(AdapterError, match="two of its members have one name"):
        read_adapter(tmp_path / "a.pt")
