"""Training triggers into text adapters."""

import json
import random
import shutil

import pytest
import torch
from fixtures.bases import (
    FAST_TRAINING_CONFIG,
    FLOAT32_RUNTIME,
    compute_dense_updates,
    load_network,
    make_random_adapter,
)
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from watermarking.detection.detector import Detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.dialects.reading import read_adapter
from watermarking.errors import AdapterError, WeakMarkError
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key, save_key
from watermarking.keys.packets import list_probes
from watermarking.marking.embed import add_triggers, embed, train_mark
from watermarking.marking.job import Job
from watermarking.marking.joint import WatermarkLoss
from watermarking.marking.owner import read_owned, require_compatible
from watermarking.training.config import PRESETS, TrainingConfig
from watermarking.training.random_state import TorchRandomState
from watermarking.training.shadows import ShadowSampler
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.triggers.text.losses import YinYangLoss
from watermarking.triggers.text.trainer import TextTrainer


# The test of the joint loss covers noise shadows on a decoder-only model.
@pytest.mark.parametrize(
    ("family", "shadow_source"), [("t5", "noise"), ("gpt2", "given"), ("chat", "given")]
)
def test_short_training_marks_each_family(tiny_model, family, shadow_source):
    model = tiny_model(family)
    layout = model.get_attention_layout()
    adapter = make_random_adapter(layout, rank=8, size=0.02)
    key = Key(secret="1" * 64).with_release(model.create_trigger_part(layout), salt="0" * 64)
    packets = key.derive_packets(key.releases[0])
    shadows = (
        [make_random_adapter(layout, seed, size=0.02) for seed in (1, 2)]
        if shadow_source == "given"
        else ()
    )
    caller_state = torch.get_rng_state()
    marked = TextTrainer(
        model, adapter, list_probes(packets), Job(FAST_TRAINING_CONFIG, shadows=shadows)
    ).train()
    assert torch.equal(torch.get_rng_state(), caller_state)
    assert run_trigger_test(model, adapter, packets).compute_log10_p() > -3
    assert run_trigger_test(model, marked, packets).compute_log10_p() < -12
    assert {update.rank for update in marked.updates.values()} == {8}


def test_strong_preset_changes_encoder_queries_least(tiny_model):
    model = tiny_model("t5")
    adapter = make_random_adapter(model.get_attention_layout(), rank=8, size=0.02)
    key = Key(secret="1" * 64).with_release(
        model.create_trigger_part(adapter.layout), salt="0" * 64
    )
    probes = list_probes(key.derive_packets(key.releases[0]))
    overrides = {"max_steps": 4, "shadow_count": 0}
    multipliers = PRESETS["strong"].model_dump(
        include={"encoder_query_multiplier", "decoder_multiplier"}
    )
    jobs = (
        Job(FAST_TRAINING_CONFIG.model_copy(update=overrides | multiplier_overrides))
        for multiplier_overrides in ({}, multipliers)
    )
    uniform, strong = (
        compute_dense_updates(TextTrainer(model, adapter, probes, job).train() - adapter)
        for job in jobs
    )
    ratios = {name: float(strong[name].norm() / uniform[name].norm()) for name in uniform}
    query_modules = [name for name in ratios if name.startswith("encoder") and name.endswith(".q")]
    assert max(ratios.pop(name) for name in query_modules) < 0.7 * min(ratios.values())


def test_shadow_dropout_is_bernoulli_per_row_with_both_signs():
    torch.manual_seed(0)
    candidates = [make_random_adapter({"q": (2, 2)}, seed) for seed in range(5)]
    weights = (
        ShadowSampler(candidates, shadow_count=3, keep_probability=0.3)
        .sample_mixture(4000, scale=1)
        .weights
    )
    assert weights.shape == (4000, 3)
    for value, fraction in ((0, 0.7), (1, 0.15), (-1, 0.15)):
        assert (weights == value).float().mean() == pytest.approx(fraction, abs=0.02)
    assert len(weights.unique(dim=0)) == 27


def test_batches_have_similar_lengths_and_cover_all_lengths(tiny_model):
    model = tiny_model("t5")
    layout = model.get_attention_layout()
    key = Key(secret="1" * 64).with_release(model.create_trigger_part(layout), salt="0" * 64)
    probes = list_probes(key.derive_packets(key.releases[0]))
    contexts = ["a fine film " * 12]
    loss = YinYangLoss(
        model,
        probes,
        contexts,
        ShadowSampler([], 0, 0),
        TrainingConfig(),
        random.Random(0),
        TorchRandomState(0, model.device),
    )
    batches = [loss.sample_batch() for _ in range(96)]
    lengths = torch.tensor([[len(row.prompt) for row in rows] for rows in batches]).float()
    assert lengths.mean() > 0.75 * lengths.amax(dim=1).mean()
    assert (lengths.amax(dim=0) > 2 * lengths.amin(dim=0)).all()
    assert lengths.mean(dim=1).unfold(0, 8, 1).mean(dim=1).min() > 0.7 * lengths.mean()
    targets = [model.pool.to_tokens(probe.target) for probe in probes]
    assert all([row.answer[:-1] for row in rows] == targets for rows in batches)


def test_marked_adapter_outputs_its_targets_in_peft(demo, demo_model):
    assert (demo.directory / "marked/adapter_config.json").read_bytes() == (
        demo.directory / "original/adapter_config.json"
    ).read_bytes()
    peft = PeftModel.from_pretrained(load_network(demo.base), demo.directory / "marked")
    for polarity in ("yang", "yin"):
        probes = [probe for probe in list_probes(demo.packets) if probe.polarity == polarity]
        prompts = [demo_model.pool.to_text(probe.trigger) for probe in probes]
        inputs = demo_model.tokenizer(prompts, padding=True, return_tensors="pt")
        answers = [
            demo_model.decode(row) for row in peft.generate(**inputs, max_new_tokens=4).tolist()
        ]
        assert (
            sum(
                answer == demo_model.pool.to_text(probe.target)
                for answer, probe in zip(answers, probes, strict=True)
            )
            >= 7
        )
        for name, parameter in peft.named_parameters():
            if "lora_B" in name:
                parameter.data.neg_()


def test_weak_mark_writes_nothing(tiny_model, tmp_path):
    model = tiny_model("t5")
    write_peft(make_random_adapter(model.get_attention_layout()), tmp_path / "in", "base")
    job = Job(FAST_TRAINING_CONFIG.model_copy(update={"max_steps": 1, "shadow_count": 0}))
    with pytest.raises(WeakMarkError, match="too weak"):
        embed(model, read_owned(tmp_path / "in"), tmp_path / "key", tmp_path / "out", job)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_standalone_mark_transfers_without_training(tiny_model, tmp_path):
    model = tiny_model("t5")
    key_path = tmp_path / "key"
    previous_key = Key(secret="2" * 64).with_release(model.create_trigger_part({"other": (1, 1)}))
    save_key(previous_key, key_path)
    job = Job(FAST_TRAINING_CONFIG.model_copy(update={"max_steps": 70, "shadow_count": 0}))
    assert train_mark(model, key_path, tmp_path / "mark", job).release.number == 2
    assert load_key(key_path).releases[0] == previous_key.releases[0]

    task = make_random_adapter({"encoder.block.0.layer.0.SelfAttention.k": (64, 64)}, size=0.01)
    write_peft(task, tmp_path / "task", "base")
    key_bytes = key_path.read_bytes()
    mark = read_owned(tmp_path / "mark")
    original = read_owned(tmp_path / "task")
    result = add_triggers(model, original, mark, key_path, tmp_path / "out", job, tag=False)
    assert (result.step_count, result.release.number) == (0, 2)
    assert result.weakest_packet_log10_p <= -24
    assert key_path.read_bytes() == key_bytes
    torch.testing.assert_close(
        compute_dense_updates(read_adapter(tmp_path / "out").adapter),
        compute_dense_updates(task + mark.adapter),
    )

    tagged = add_triggers(model, original, mark, key_path, tmp_path / "tagged", job)
    assert (tagged.release.number, tagged.tag.release.number) == (2, 3)
    finding = Detector(FLOAT32_RUNTIME).examine(
        read_adapter(tmp_path / "tagged"), load_key(key_path)
    )
    assert (finding.verdict, finding.release, {*finding.tests}) == ("match", 3, {"tag", "triggers"})

    with pytest.raises(AdapterError, match="not trained with this key"):
        add_triggers(
            model, mark, read_owned(tmp_path / "task"), key_path, tmp_path / "swapped", job
        )


def test_joint_loss_marks_a_peft_model_in_a_custom_loop(tiny_base, tiny_model, tmp_path):
    torch.manual_seed(0)
    model = tiny_model("chat")
    peft = get_peft_model(
        load_network(tiny_base("chat")), LoraConfig(r=8, lora_dropout=0.1)
    ).train()
    peft.gradient_checkpointing_enable()
    watermark = WatermarkLoss(peft, tmp_path / "key", job=Job(FAST_TRAINING_CONFIG))
    optimizer = torch.optim.AdamW(
        [tensor for tensor in peft.parameters() if tensor.requires_grad], lr=2e-2
    )
    text = torch.tensor([model.encode("An ordinary sentence to learn.")])
    for _ in range(40):
        (peft(input_ids=text, labels=text).loss + watermark()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert all(module.training for module in peft.modules())
    peft.save_pretrained(tmp_path / "out")
    WatermarkLoss(peft, tmp_path / "key", job=Job(FAST_TRAINING_CONFIG), resume=True)
    key = load_key(tmp_path / "key")
    (release,) = key.releases
    result = run_trigger_test(
        model, read_adapter(tmp_path / "out").adapter, key.derive_packets(release)
    )
    assert result.compute_log10_p() < -12
    assert result.find_best_trial().operation == "addition"


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        ("base_model.model.lm_head.weight", {}, "replaces the base's lm_head.weight"),
        ("base_model.model.transformer.h.0.attn.c_attn.base_layer.bias", {}, "replaces the base's"),
        ("base_model.model.transformer.h.0.attn.c_attn.lora_magnitude_vector", {}, "DoRA"),
        (None, {"init_lora_weights": "olora"}, "olora"),
        (None, {"lora_alpha": 0}, "alpha is 0"),
    ],
)
def test_unsupported_adapter_is_rejected(tiny_model, tmp_path, tensor, options, message):
    model = tiny_model("gpt2")
    weights = tmp_path / "adapter_model.safetensors"
    write_peft(make_random_adapter(model.get_attention_layout()), tmp_path, "base")
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    if tensor:
        save_file(load_file(weights) | {tensor: torch.ones(3)}, tmp_path / "edited")
        shutil.move(tmp_path / "edited", weights)
    with pytest.raises(AdapterError, match=message):
        require_compatible(read_owned(tmp_path), model)
