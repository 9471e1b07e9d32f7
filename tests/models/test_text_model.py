"""Hashing, loading and running text models."""

import shutil

import pytest
import torch
from fixtures.bases import FAMILIES, FLOAT32_RUNTIME, load_network, make_random_adapter
from huggingface_hub import HfApi
from transformers.pytorch_utils import Conv1D

from watermarking.errors import BaseModelError
from watermarking.models.basefiles import find_base, find_pinned_base
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.models.text.model import TokenizedExample

ROWS = [TokenizedExample((50, 600, 70, 8), (900, 41)), TokenizedExample((300, 20), (11, 12))]
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
POOL_DIGESTS = {
    "t5": "8b39ebc1b97e5f83a4a665763c0633707724d070cc17071db3e089f3a54c48e7",
    "gpt2": "04a14d974b47ab6ffaee561e042ead60247749ed048fa8d7b7babaf4cf2e6bb4",
    "chat": "254b313e03ec5ac405d017e9b0a3af5ac3f970fceaba0456008bd9fb52a84fd7",
}


def compute_logits_and_gradient(model):
    adapter = make_random_adapter(model.get_attention_layout(), size=0.1).to(model.device)
    ups = [update.up.requires_grad_() for update in adapter.updates.values()]
    logits = model.compute_logits(ROWS, AdapterMixture.from_adapter(adapter, [1, -1]))
    logits.log_softmax(dim=-1)[..., 5].sum().backward()
    return logits.detach().flatten().cpu(), torch.cat([up.grad.flatten() for up in ups]).cpu()


@pytest.mark.parametrize("family", FAMILIES)
def test_pool_words_round_trip_through_text(tiny_model, family):
    model = tiny_model(family)
    token_ids = model.tokenizer.encode(
        "the " + " ".join(model.pool.words), add_special_tokens=False
    )
    assert tuple(token_ids[1:]) == model.pool.token_ids
    assert len(set(model.pool.words)) == 4096
    assert model.pool.digest == POOL_DIGESTS[family], "keys made for this base would stop working"


@pytest.mark.parametrize("family", FAMILIES)
def test_applying_adapter_leaves_base_unchanged(tiny_model, family):
    model = tiny_model(family)
    empty_mixture = AdapterMixture([], torch.empty(2, 0))
    expected = model.compute_logits(ROWS, empty_mixture)
    model.compute_logits(
        ROWS, AdapterMixture.from_adapter(make_random_adapter(model.layout, size=1e30), [1, -1])
    )
    with pytest.raises(RuntimeError):
        model.compute_logits(
            ROWS,
            AdapterMixture.from_adapter(
                make_random_adapter(dict.fromkeys(model.get_attention_layout(), (3, 3))), [1]
            ),
        )
    assert torch.equal(model.compute_logits(ROWS, empty_mixture), expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("precision", "checkpointing", "min_cosine"),
    [
        ("float32", True, 0.99999),
        ("bfloat16", False, 0.99),
        ("bfloat16", True, 0.99),
    ],
)
def test_checkpointing_and_bfloat16_agree_with_float32(
    tiny_base, tiny_model, family, device, precision, checkpointing, min_cosine
):
    runtime = Runtime(device=device, precision=precision, gradient_checkpointing=checkpointing)
    model = load_model(find_base(str(tiny_base(family))), runtime)
    assert model.layout == tiny_model(family).layout
    for actual, expected in zip(
        compute_logits_and_gradient(model),
        compute_logits_and_gradient(tiny_model(family)),
        strict=True,
    ):
        assert torch.cosine_similarity(actual, expected, dim=0) > min_cosine


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_4bit_runtime_equals_float32_with_dequantized_weights(tiny_base, family, device):
    files = find_base(tiny_base(family))
    runtime = Runtime(device=device, precision="4bit", gradient_checkpointing=True)
    model = load_model(files, runtime)
    reference = load_model(files, FLOAT32_RUNTIME)
    from bitsandbytes.functional import dequantize_4bit  # After load_model, which blocks kernels.

    assert model.layout == reference.layout
    quantized = [name for name, module in model.modules.items() if hasattr(module, "quant_state")]
    assert set(quantized) >= model.get_attention_layout().keys()
    for name in quantized:
        packed = model.modules[name].weight
        weight = dequantize_4bit(packed.data, packed.quant_state).float()
        module = reference.modules[name]
        weight = (weight.T if isinstance(module, Conv1D) else weight).to(module.weight)
        assert (weight - module.weight).norm() < 0.12 * module.weight.norm()
        module.weight.copy_(weight)
    for actual, expected in zip(
        compute_logits_and_gradient(model), compute_logits_and_gradient(reference), strict=True
    ):
        assert torch.cosine_similarity(actual, expected, dim=0) > 0.99


@pytest.mark.parametrize(
    "file", ["model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_edited_base_fails_hash_check(tiny_base, tmp_path, file):
    copy_directory = shutil.copytree(tiny_base("chat"), tmp_path / "copy")
    identity = find_base(str(tiny_base("chat"))).identity
    assert find_pinned_base(identity, location=str(copy_directory)).identity == identity
    with (copy_directory / file).open("ab") as edited:
        edited.write(b" ")
    with pytest.raises(BaseModelError, match=f"{file} differs"):
        find_pinned_base(identity, location=str(copy_directory))


def test_files_that_are_not_hashed_are_not_loaded(tiny_base, tmp_path):
    copy_directory = shutil.copytree(tiny_base("gpt2"), tmp_path / "copy")
    identity = find_base(str(copy_directory)).identity
    (copy_directory / "chat_template.jinja").write_text("{{ messages }}")
    assert not load_model(find_pinned_base(identity), FLOAT32_RUNTIME).is_chat


def test_sharded_base_is_fetched_from_given_hub(tiny_model, tiny_base, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    directory = hub.copy("maker/base", tiny_base("t5"))
    (directory / "model.safetensors").unlink()
    load_network(tiny_base("t5")).save_pretrained(directory, max_shard_size="1MB")
    api = HfApi(endpoint=hub.url, token=False)
    identity = find_base("maker/base", api).identity
    assert sum(name.endswith(".safetensors") for name in identity.files) > 1
    model = load_model(find_pinned_base(identity, api), FLOAT32_RUNTIME)
    assert torch.equal(
        compute_logits_and_gradient(model)[0], compute_logits_and_gradient(tiny_model("t5"))[0]
    )
