"""Files, configs and lists of tensor names from published adapters."""

import json

import pytest
import torch
from fixtures.dialects import make_factors, save_tensors
from huggingface_hub import HfApi

from watermarking.containers.source import TensorInfo
from watermarking.detection.detector import Detector
from watermarking.dialects.reading import parse_adapter, read_adapter
from watermarking.errors import AdapterError, WeakMarkError
from watermarking.keys.keyfile import load_key
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag
from watermarking.module_names import normalize_module_name


class HeaderOnlySource:
    """A header without tensor data."""

    signature = None
    skip_messages = ()

    def __init__(self, path):
        listing = json.loads(path.read_text())
        self.name = path.name
        self.metadata = listing["metadata"] or {}
        self.infos = {
            name: TensorInfo(tuple([4, 4] if shape is None else shape), True, 4)
            for name, shape in listing["keys"].items()
        }


def assert_all_tensors_listed(file):
    applied = {name for stored in file.modules.values() for name in stored.tensor_names.values()}
    assert sorted([*applied, *file.ignored]) == sorted(file.source.infos)


def test_published_adapters_are_fully_read_and_tagged(reference, hub, tmp_path):
    rejected = {}
    for directory in filter(lambda path: path.is_dir(), (reference / "adapters/wild").iterdir()):
        file = read_adapter(directory)
        assert_all_tensors_listed(file)
        assert not file.adapter.skip_messages
        key = tmp_path / f"{directory.name}.key"
        output_path = tmp_path / directory.name
        try:
            embed_tag(read_owned(directory), key, output_path, api=HfApi(hub.url))
        except (AdapterError, WeakMarkError):
            rejected[directory.name] = len(file.modules)
            continue
        verdicts = [
            Detector().examine(suspect, load_key(key)).verdict
            for suspect in (read_adapter(output_path), file)
        ]
        assert verdicts == ["match", "no_match"]
    # One has a classifier's three modules, and every B of the other is zero.
    assert rejected == {"distilbert-base-uncased-1": 3, "flan-t5-small-1": 48}


def test_published_names_agree_across_dialects(reference):
    families = {"flux": set(), "unet": set()}
    files = {
        path.stem: parse_adapter(path, HeaderOnlySource(path), None)
        for path in (reference / "adapters/keylists").glob("*.json")
    }
    for name, file in files.items():
        assert_all_tensors_listed(file)
        assert not file.skip_messages, name
    for family, largest in (
        ("flux", "flux_control_lora_format"),
        ("unet", "2100-lora_safetensors"),
    ):
        (file,) = [file for name, file in files.items() if name.endswith(largest)]
        families[family] = {
            (normalize_module_name(name), shape) for name, shape in file.layout.items()
        }
    for name, file in files.items():
        modules = {
            (normalize_module_name(module), shape)
            for module, shape in file.layout.items()
            if "encoder" not in module
        }
        if "flux" in name:
            assert modules <= families["flux"], name
        elif name.endswith("_bin"):
            assert {module for module, _ in modules} == {module for module, _ in families["unet"]}
        elif not ("krea" in name or "MLX" in name):
            assert modules <= families["unet"], name


def test_published_configs_give_scale_or_skip_message(reference, tmp_path):
    down, up = make_factors(0, 8, 8)
    for path in sorted((reference / "adapters/configs").glob("*.json")):
        config = json.loads(path.read_text())
        directory = tmp_path / path.stem
        method = config.get("peft_type", "MLX" if "lora_parameters" in config else "LORA")
        roles, scale = {
            "LORA": ({"lora_A.weight": down, "lora_B.weight": up}, config.get("lora_alpha", 0) / 2),
            "ADALORA": (
                {"lora_A": down, "lora_B": up, "lora_E": torch.ones(2, 1)},
                config.get("lora_alpha", 0) / config.get("init_r", 1),
            ),
            "LOHA": (
                {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up**0, "hada_w2_b": down**0 / 2},
                config.get("alpha", 0) / 2,
            ),
            "LOKR": (
                {"lokr_w1": torch.ones(1, 1), "lokr_w2_a": up, "lokr_w2_b": down},
                config.get("alpha", 0) / 2,
            ),
            "MLX": ({"lora_a": down.T, "lora_b": up.T}, 10),
            "IA3": ({"ia3_l": torch.ones(8, 1)}, None),
        }[method]
        tensors = {f"base_model.model.q.{role}": tensor for role, tensor in roles.items()}
        save_tensors(tensors, directory / "adapter_model.safetensors")
        (directory / "adapter_config.json").write_bytes(path.read_bytes())
        if method == "IA3":
            with pytest.raises(AdapterError, match="peft_type=IA3 is not supported"):
                read_adapter(directory)
            continue
        adapter = read_adapter(directory).adapter
        update = adapter.updates["q"]
        scale *= 2**0.5 if config.get("use_rslora") else 1
        torch.testing.assert_close(update.up @ update.down, scale * up @ down, rtol=1e-4, atol=1e-4)
        restructuring = [option for option in ("use_bdlora", "kasa_config") if config.get(option)]
        assert list(adapter.skip_messages) == [
            f"the PEFT option {option} is not supported" for option in restructuring
        ]
