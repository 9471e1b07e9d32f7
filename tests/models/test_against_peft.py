"""Plain PEFT is the independent reference for every scale rule and for both signs."""

import pytest
import torch
from fixtures.bases import FAMILIES, load_network
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists

from watermarking.dialects.peft.config import PeftSettings
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.dialects.rewriting import rewrite_adapter
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TokenizedExample

ROWS = [TokenizedExample((50, 600, 70, 8), (900, 41, 7)), TokenizedExample((300, 20), (11, 12, 13))]
CASES = [
    *((family, {}) for family in FAMILIES),
    *((family, {"target_modules": "all-linear", "use_rslora": True}) for family in FAMILIES),
    ("t5", {"rank_pattern": {"v": 2}, "alpha_pattern": {r"block\.0.*q": 3, "q": 40}}),
    ("chat", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    ("gpt2", {"target_modules": ["wpe", "c_attn"]}),
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_peft_logits(model):
    rows = []
    for prompt, answer in ROWS:
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [(0, *answer[:-1])]}
        else:
            inputs = {"input_ids": [prompt + answer[:-1]]}
        with torch.no_grad():
            logits = model.eval()(
                **{name: torch.tensor(ids) for name, ids in inputs.items()}
            ).logits
        rows.append(logits[0, -len(answer) :])
    return torch.stack(rows)


def save_peft_model(base, options, directory):
    torch.manual_seed(1)
    model = get_peft_model(load_network(base), LoraConfig(r=4, lora_alpha=10, **options))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.08)
    model.save_pretrained(directory)
    return model


def assert_logits_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "options"), CASES)
def test_logits_equal_those_of_peft_for_both_signs(
    tiny_base, tiny_model, tmp_path, family, options
):
    reference = save_peft_model(tiny_base(family), options, tmp_path)
    added = compute_peft_logits(reference)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name or "lora_embedding_B" in name:
            parameter.data.neg_()
    subtracted = compute_peft_logits(reference)
    assert (added - subtracted).abs().max() > 0.02

    model = tiny_model(family)
    mixture = AdapterMixture.from_adapter(read_adapter(tmp_path).adapter, [1, 1, -1, -1])
    expected = torch.cat([added, subtracted])
    assert_logits_close(model.compute_logits(ROWS * 2, mixture), expected)
    assert_logits_close(
        model.compute_logits(ROWS * 2, mixture, pool_only=True),
        expected[..., list(model.pool.token_ids)],
    )


@pytest.mark.parametrize(("family", "options"), CASES)
@pytest.mark.parametrize("is_resized", [False, True])
def test_peft_loads_rewritten_adapter(tiny_base, tiny_model, tmp_path, family, options, is_resized):
    save_peft_model(tiny_base(family), options, tmp_path / "in")
    original = read_adapter(tmp_path / "in")
    first_modules = list(original.adapter.updates)[:2]
    changed = original.adapter * 0.7
    changed = changed + original.adapter.select_modules(first_modules) if is_resized else changed
    (tmp_path / "out").mkdir()
    rewrite_adapter(original, changed, tmp_path / "out/adapter_model.safetensors")
    loaded = PeftModel.from_pretrained(load_network(tiny_base(family)), tmp_path / "out")
    assert_logits_close(
        tiny_model(family).compute_logits(ROWS, AdapterMixture.from_adapter(changed, [1])),
        compute_peft_logits(loaded),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_merge_written_by_write_peft(tiny_base, tiny_model, tmp_path, family):
    save_peft_model(tiny_base(family), {}, tmp_path / "a")
    save_peft_model(tiny_base(family), {"target_modules": "all-linear"}, tmp_path / "b")
    first, second = (read_adapter(tmp_path / name).adapter for name in "ab")
    write_peft(first - second, tmp_path / "out", "base")
    loaded = PeftModel.from_pretrained(load_network(tiny_base(family)), tmp_path / "out")
    mixture = AdapterMixture([first, second], torch.tensor([[1.0, -1.0]] * 2))
    assert_logits_close(
        tiny_model(family).compute_logits(ROWS, mixture), compute_peft_logits(loaded)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q", "layer.1.EncDecAttention.v"]},
        {"target_modules": r"encoder\..*\.(q|k)", "exclude_modules": r".*block\.0.*"},
        {"target_modules": ["q", "v"], "exclude_modules": ["SelfAttention.v"]},
        {"target_modules": ["q"], "layers_to_transform": [1]},
        {"target_modules": ["q"], "layers_to_transform": 0, "layers_pattern": "layer"},
        {"target_modules": ["q", "wo"], "modules_to_save": ["DenseReluDense"]},
    ],
)
def test_target_modules_equal_those_of_peft(tiny_model, options):
    modules = list(tiny_model("t5").layout)
    config = LoraConfig(**options)
    expected = {name for name in modules if check_target_module_exists(config, name)}
    assert expected and PeftSettings(**options).select_target_modules(modules) == expected
