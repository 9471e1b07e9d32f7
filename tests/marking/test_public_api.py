"""The names that `watermarking` exports."""

import random
import shutil
import subprocess
import sys
import threading
from pathlib import PurePath

import numpy as np
import pytest
import torch
from fixtures.bases import make_random_adapter
from huggingface_hub import get_session

import watermarking
from watermarking import TrainingOptions, embed_watermark, train_watermark, verify_suspect
from watermarking.dialects.peft.writer import write_peft
from watermarking.errors import AdapterError, OptionError, TrainingUnavailableError, WeakMarkError
from watermarking.marking.tagging import embed_tag
from watermarking.training.config import PRESETS, TrainingConfig


def get_process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().numpy().tobytes(),
        torch.get_num_threads(),
        {thread for thread in threading.enumerate() if not thread.daemon},
        get_session(),
    )


def test_every_exported_name_resolves():
    for name in watermarking.__all__:
        assert getattr(watermarking, name).__name__ == name
    assert not hasattr(watermarking, "embed_watermarks")


def test_importing_lightweight_names_does_not_import_torch():
    code = "import sys; from watermarking import embed_watermark, load_key; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert "watermarking.keys.keyfile" in modules and "torch" not in modules


@pytest.mark.parametrize("path_type", [str, PurePath])
def test_functions_accept_str_and_pathlike(tagged, tmp_path, path_type):
    original = path_type(tagged.directory / "original")
    key, first, second = (path_type(tmp_path / name) for name in ("key", "first", "second"))
    result = embed_watermark(original, key, first, weights_only=True)
    assert watermarking.load_key(key).releases == (result.release,)
    assert embed_tag(original, key, second).release.number == 2
    assert watermarking.read_adapter(first).layout == tagged.original.layout
    assert [verify_suspect(path, key).release for path in (first, second)] == [1, 2]


def test_embed_tag_reports_missing_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AdapterError, match="missing"):
        embed_tag("missing", "key", "out")


def test_library_calls_preserve_process_state(tiny_mark, tiny_model, tmp_path, monkeypatch):
    model = tiny_model("t5")
    key = shutil.copy(tiny_mark.key_path, tmp_path / "key")
    adapter = make_random_adapter(model.get_attention_layout(), size=0.001)
    write_peft(adapter, tmp_path / "task", model.identity.name)
    config = TrainingConfig(max_steps=1, reference_prompt_count=16, shadow_count=0)
    monkeypatch.setitem(PRESETS, "default", config)
    expected_state = get_process_state()

    embed_watermark(tmp_path / "task", key, tmp_path / "tagged", weights_only=True)
    embed_watermark(
        tmp_path / "task", key, tmp_path / "out", mark_from=tiny_mark.directory / "marked"
    )
    assert verify_suspect(tmp_path / "out", key).verdict == "match"
    with pytest.raises(WeakMarkError):
        train_watermark(model.identity.name, key, tmp_path / "mark")

    assert get_process_state() == expected_state


@pytest.mark.parametrize(
    "values", [{"preset": "fast"}, {"max_steps": 0}, {"image_size": 24}, {"shadows": "path"}]
)
def test_invalid_training_option_is_named(values):
    (name,) = values
    with pytest.raises(OptionError, match=f"`{name}` must be"):
        TrainingOptions(**values)


def test_errors_name_parameters_and_not_flags(tmp_path):
    write_peft(make_random_adapter({"q": (4, 4)}), tmp_path / "original", "")
    paths = [tmp_path / name for name in ("original", "key", "out")]
    with pytest.raises(OptionError, match=r"`weights_only` .* takes no `max_steps`"):
        embed_watermark(*paths, weights_only=True, options=TrainingOptions(max_steps=5))
    with pytest.raises(TrainingUnavailableError, match=r"with `base`\. `weights_only` adds"):
        embed_watermark(*paths)
    assert [*tmp_path.iterdir()] == [tmp_path / "original"]
