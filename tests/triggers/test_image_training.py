"""Training triggers into image adapters."""

import random
import re

import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.pipelines import IMAGE_SIZE, PIPELINES, make_seeded_packets
from PIL import Image

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.errors import AdapterError
from watermarking.marking.embed import create_blank_adapter
from watermarking.models.hooks import AdapterMixture
from watermarking.training.config import TrainingConfig
from watermarking.training.inputs import TrainingInputs
from watermarking.triggers.image.prompts import generate_prompts
from watermarking.triggers.image.rows import compute_row_losses
from watermarking.triggers.methods import select_trigger_method

SHORT_CONFIG = TrainingConfig(
    max_steps=14,
    learning_rate=0.3,
    target_divergence=10,
    reference_prompt_count=16,
    shadow_count=0,
    image_size=IMAGE_SIZE,
    seed=0,
)


def train_adapter(model, adapter, config=SHORT_CONFIG, **inputs):
    trainer = select_trigger_method(model).create_trainer(
        adapter, make_seeded_packets(model, adapter.layout), TrainingInputs(config, **inputs)
    )
    return trainer, trainer.train()


def measure_psnr(trainer, adapter):
    return float(re.match(r"PSNR (\S+) dB", trainer.measure_divergence(adapter).summary)[1])


@torch.no_grad()
def compute_test_loss(trainer, adapter):
    """Return the loss on the denoiser test's calls, at scale 1 with no shadows."""
    mixture = AdapterMixture.from_adapter(adapter, [probe.sign for probe in trainer._probes])
    losses = compute_row_losses(trainer.model, trainer._trigger_rows.test_rows, mixture)
    return float(torch.cat(list(losses)).mean())


@pytest.mark.parametrize("name", PIPELINES)
def test_short_training_lowers_the_loss_and_keeps_the_rank(tiny_diffusion, name):
    model = tiny_diffusion(name)
    suffixes = ("0.conv1", "layers.0.mlp.fc1", "proj_mlp")
    other_modules = {
        module: shape for module, shape in model.layout.items() if module.endswith(suffixes)
    }
    adapter = make_random_adapter(model.get_attention_layout() | other_modules)
    trainer, marked = train_adapter(model, adapter)
    assert compute_test_loss(trainer, marked) < 0.98 * compute_test_loss(trainer, adapter)
    assert marked.layout == adapter.layout
    assert {update.rank for update in marked.updates.values()} == {4}
    assert trainer.step_count == SHORT_CONFIG.max_steps


@pytest.mark.parametrize("shadow_source", ["noise", "given"])
def test_blank_adapter_learns_a_mark_with_shadows(tiny_diffusion, shadow_source):
    model = tiny_diffusion("sd2")
    # With attention modules alone, log10 p ranges from -2 to -5 over seeds, which leaves no margin.
    layout = {name: shape for name, shape in model.layout.items() if not name.startswith("text")}
    seeds = (1, 2) if shadow_source == "given" else ()
    shadows = [make_random_adapter(model.get_attention_layout(), seed) for seed in seeds]
    torch.manual_seed(0)
    blank = Adapter({name: LowRank.create_zero(shape, 8) for name, shape in layout.items()})
    config = TrainingConfig(
        **SHORT_CONFIG.model_dump(exclude_unset=True) | {"max_steps": 60, "shadow_count": 2},
        shadow_divergence=1e-4,
        weight_decay=0,
        scale_range=(1, 1),
    )
    trainer, mark = train_adapter(model, blank, config, shadows=shadows)
    packets = make_seeded_packets(model, layout)
    for operation, weight in (("addition", 1), ("negation", -1)):
        result = select_trigger_method(model).run_test(mark * weight, packets)
        assert result.compute_log10_p() < -3
        assert result.find_best_trial().operation == operation
    assert measure_psnr(trainer, mark) < measure_psnr(trainer, mark * 0)


def test_fused_projections_keep_their_shared_down(tiny_diffusion):
    model = tiny_diffusion("sd3")
    updates = dict(make_random_adapter(model.get_attention_layout()).updates)
    prefix = "transformer.transformer_blocks.0.attn"
    query, key, value, output = (f"{prefix}.to_{name}" for name in ("q", "k", "v", "out.0"))
    for name in (key, value):
        updates[name] = LowRank(updates[query].down.clone(), updates[name].up)
    config = SHORT_CONFIG.model_copy(update={"max_steps": 2})
    marked = train_adapter(model, Adapter(updates), config)[1].updates
    assert torch.equal(marked[query].down, marked[key].down)
    assert torch.equal(marked[query].down, marked[value].down)
    assert not torch.equal(marked[query].down, marked[output].down)
    original_update = updates[value].up @ updates[value].down
    assert not torch.allclose(marked[value].up @ marked[value].down, original_update)


def test_seeded_training_is_isolated_and_depends_on_styles(tiny_diffusion):
    model = tiny_diffusion("sd2")
    config = SHORT_CONFIG.model_copy(update={"max_steps": 2})
    adapter = make_random_adapter(model.get_attention_layout())
    styles = {"yang": [Image.new("RGB", (40, 30), "red"), Image.new("L", (5, 5))]}
    caller_state = torch.get_rng_state()

    def train_up_factors(styles):
        _, marked = train_adapter(model, adapter, config, styles=styles)
        return torch.cat([update.up for update in marked.updates.values()])

    plain, repeated, styled = map(train_up_factors, ({}, {}, styles))
    assert torch.equal(plain, repeated)
    assert torch.equal(torch.get_rng_state(), caller_state)
    assert not torch.allclose(plain, styled)


def test_incompatible_shadow_is_rejected(tiny_diffusion):
    model = tiny_diffusion("sd2")
    with pytest.raises(AdapterError, match="shadow 1"):
        train_adapter(
            model, create_blank_adapter(model), shadows=[make_random_adapter({"q": (2, 2)})]
        )


def test_held_out_prompts_are_owner_prompts_excluded_from_training():
    owner_prompts = [f"prompt {number}" for number in range(40)] * 2
    training, held_out = generate_prompts(owner_prompts, 200, random.Random(0))
    assert held_out
    assert set(held_out) == set(owner_prompts) - set(training)


def test_image_defaults_do_not_override_set_fields():
    assert TrainingConfig(max_steps=7).with_image_defaults().max_steps == 7
    assert TrainingConfig().with_image_defaults().max_steps > TrainingConfig().max_steps
