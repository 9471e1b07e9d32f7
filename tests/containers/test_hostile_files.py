"""No file can stall a reader, exhaust its memory, or put unencodable text in its result."""

import json
import pickle
import random
import resource
import sys

import pytest
import torch
from fixtures import hostile_files
from fixtures.dialects import make_factors, write_gguf
from fixtures.hostile_files import serialize_with_torch
from safetensors.torch import load_file, save

from watermarking.detection.detector import Detector
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, format_error

FUZZ_COUNT = 300
DOWN, UP = make_factors(0, 3, 3)
TENSORS = {"base_model.model.h.0.q.lora_A.weight": DOWN, "base_model.model.h.0.q.lora_B.weight": UP}


def get_peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)


def read_and_measure(paths):
    """Return the skip code of every path, and the growth of peak memory in MiB."""
    initial_mib = get_peak_mib()
    codes = []
    for path in paths:
        with pytest.raises(AdapterError) as raised:
            read_adapter(path)
        codes.append(raised.value.code)
        del raised  # Its traceback would keep the decoder's objects alive.
    return codes, get_peak_mib() - initial_mib


def test_hostile_pickles_are_skipped_in_bounded_time_and_memory(tmp_path):
    paths = hostile_files.write_hostile_pickles(tmp_path)
    uncompressed = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT * 2**23 + pickle.STOP
    paths["legacy-objects"] = hostile_files.write_legacy_pickle(tmp_path / "a.bin", uncompressed)
    codes, growth_mib = hostile_files.run_in_fork(lambda: read_and_measure(paths.values()))
    assert dict(zip(paths, codes, strict=True)) == {
        "opcode-bomb": "too_large",
        "object-bomb": "too_large",
        "zip-allocation": "no_lora_factors",
        "legacy-allocation": "no_lora_factors",
        "zip-nested-key": "no_lora_factors",
        "legacy-nested-key": "no_lora_factors",
        "legacy-objects": "too_large",
    }
    assert growth_mib < 200


@pytest.mark.parametrize(
    "write", [hostile_files.write_surrogate_safetensors, hostile_files.write_surrogate_pickle]
)
def test_copy_with_surrogate_names_matches_and_is_encodable(tagged, tmp_path, write):
    tensors = load_file(tagged.directory / "marked/adapter_model.safetensors")
    file = read_adapter(write(tensors, tmp_path / "copy.bin"))
    assert_encodable(file)
    assert "x\\ud800" in file.layout and file.ignored == ["x\\ud800"]
    assert Detector().examine(file, tagged.key).verdict == "match"


def test_escaped_name_does_not_replace_another_tensor(tmp_path):
    torch.save(TENSORS | {"x\ud800": DOWN, "x\\ud800": UP}, tmp_path / "a.bin")
    assert len(read_adapter(tmp_path / "a.bin").ignored) == 2


def test_surrogate_in_header_config_gives_encodable_message(tmp_path):
    options = json.dumps({"unet.init_lora_weights": "pissa\ud800"})
    tensors = {"unet.q.lora_A.weight": DOWN, "unet.q.lora_B.weight": UP}
    (tmp_path / "a").write_bytes(save(tensors, {"lora_adapter_metadata": options}))
    assert read_adapter(tmp_path / "a").skip_messages == [
        "the PEFT option init_lora_weights=pissa\\ud800 is not supported"
    ]


def test_long_tensor_name_is_truncated_before_it_is_matched(tmp_path):
    (tmp_path / "a").write_bytes(save(TENSORS | {".lora_E" * 10**4 + ".weight": torch.ones(1)}))
    file = read_adapter(tmp_path / "a")
    assert [len(name) for name in file.ignored] == [513] and file.skip_messages


@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy", "gguf"])
@pytest.mark.filterwarnings("ignore")
def test_mutated_file_is_read_or_raises_adapter_error(tmp_path, container):
    gguf_tensors = {"blk.0.attn_v.weight.lora_a": DOWN, "blk.0.attn_v.weight.lora_b": UP}
    original = {
        "safetensors": save(TENSORS, {"format": "pt"}),
        "zip": serialize_with_torch({"model": TENSORS}),
        "legacy": serialize_with_torch(TENSORS, _use_new_zipfile_serialization=False),
        "gguf": write_gguf(gguf_tensors, tmp_path / "a.gguf").read_bytes(),
    }[container]
    generator = random.Random(0)
    path = tmp_path / "mutated"
    read_count = 0
    for _ in range(FUZZ_COUNT):
        path.write_bytes(mutate_bytes(original, generator))
        try:
            file = read_adapter(path)
            file.load()
        except AdapterError as error:
            format_error(error).encode()
        else:
            assert_encodable(file)
            read_count += 1
    assert 0 < read_count < FUZZ_COUNT


def mutate_bytes(original, generator):
    data = bytearray(original)
    for _ in range(generator.randint(1, 3)):
        index, source_index = generator.choices(range(len(original)), k=2)
        replacement = generator.choice(
            [
                generator.randbytes(1),
                original[source_index : source_index + 4],
                b"\xff" * generator.choice([1, 4, 8]),
                b"\x00",
                b"\xed\xa0\x80",
                b"\\ud800",
            ]
        )
        data[index : index + len(replacement)] = replacement
    return data[: generator.randrange(len(data))] if generator.random() < 0.1 else data


def assert_encodable(file):
    texts = [file.layout, file.ignored, file.skip_messages, dict(file.source.metadata)]
    assert json.dumps(texts, ensure_ascii=False).encode()


def test_lokr_modules_over_limit_are_reported_and_hide_no_lora(tmp_path, monkeypatch):
    monkeypatch.setattr("watermarking.containers.limits.MAX_DENSE_MODULES", 2)
    names = (f"a{index}.lokr_w{factor}" for index in range(5) for factor in (1, 2))
    (tmp_path / "a").write_bytes(save(TENSORS | {name: torch.ones(1, 1) for name in names}))
    file = read_adapter(tmp_path / "a")
    assert set(file.layout) == {"a0", "a1", "h.0.q"}
    assert file.skip_messages[0] == "it is over the limit of 2 LoHa and LoKr modules"
