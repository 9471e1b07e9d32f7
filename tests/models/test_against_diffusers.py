"""⊕ and ⊖ by hooks, against diffusers with the same update loaded by `load_lora_weights`."""

import diffusers
import numpy as np
import pytest
import torch
from fixtures.bases import make_random_adapter
from fixtures.pipelines import IMAGE_SIZE, PIPELINES

from watermarking.adapters.adapter import Adapter
from watermarking.models.diffusion.model import SamplingConfig
from watermarking.models.hooks import AdapterMixture

PROMPTS = ["a red cat", "zvokland"]


def make_broad_adapter(model):
    """Create an adapter for attention, feed-forward layers, convolutions and the CLIP encoders."""
    suffixes = ("conv1", "downsamplers.0.conv", "proj_in", "net.2", "proj_mlp", ".q_proj", "fc2")
    other_modules = {name: shape for name, shape in model.layout.items() if name.endswith(suffixes)}
    return make_random_adapter(model.get_attention_layout() | other_modules, size=0.15)


def load_with_diffusers(directory, model, adapter, weight):
    tensors = {}
    for name, update in adapter.updates.items():
        kernel = model.modules[name].weight.shape[1:]
        tensors[f"{name}.lora_A.weight"] = update.down.view(update.rank, *kernel)
        tensors[f"{name}.lora_B.weight"] = update.up.view(*update.up.shape, *[1] * len(kernel[1:]))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(directory)
    pipeline.load_lora_weights(tensors, adapter_name="suspect")
    pipeline.set_adapters("suspect", weight)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def make_call_options():
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(PROMPTS))]
    return {"prompt": PROMPTS, "generator": generators, "height": IMAGE_SIZE, "width": IMAGE_SIZE}


@pytest.mark.parametrize("weight", [1.0, -1.0])
@pytest.mark.parametrize("name", PIPELINES)
def test_images_equal_those_of_diffusers(tiny_pipeline, tiny_diffusion, name, weight):
    model = tiny_diffusion(name)
    adapter = make_broad_adapter(model)
    pipeline = load_with_diffusers(tiny_pipeline(name), model, adapter, weight)
    expected = pipeline(**make_call_options(), num_inference_steps=2, guidance_scale=3.0).images

    def compute_max_difference(mixture):
        actual = model.generate_images(
            PROMPTS, [0, 1], mixture, SamplingConfig(steps=2, guidance=3.0, image_size=IMAGE_SIZE)
        )
        return np.abs(np.array(actual, dtype=int) - np.array(expected, dtype=int)).max()

    assert compute_max_difference(AdapterMixture.from_adapter(adapter, [weight])) <= 1
    assert compute_max_difference(AdapterMixture.from_adapter(Adapter({}), [0.0])) > 5


@pytest.mark.parametrize("name", PIPELINES)
def test_clean_latents_equal_those_of_diffusers_per_row(tiny_pipeline, tiny_diffusion, name):
    """The reference is the scheduler's first step, in a run of the whole pipeline."""
    model = tiny_diffusion(name)
    adapter = make_broad_adapter(model)
    pipeline = load_with_diffusers(tiny_pipeline(name), model, adapter, 1.0)
    is_flow = model.schedule.prediction == "flow"
    if not is_flow:
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(
            pipeline.scheduler.config, timestep_spacing="trailing", clip_sample=False
        )
    step = pipeline.scheduler.step
    recorded = []

    def record_step(output, timestep, noisy, **_):
        result = step(output, timestep, noisy)
        clean = result.prev_sample if is_flow else result.pred_original_sample
        pair = [noisy, clean]
        if name == "flux":
            pair = [
                pipeline._unpack_latents(latents, IMAGE_SIZE, IMAGE_SIZE, 2) for latents in pair
            ]
        recorded.append([latents[len(recorded)] for latents in pair])
        return (clean,)

    pipeline.scheduler.step = record_step
    # One step from a flow's level 0.5, which is shifted to 0.75, ends at the clean latent.
    steps = {"sigmas": [0.5]} if is_flow else {"num_inference_steps": 1}
    for weight in (1.0, -1.0):
        pipeline.set_adapters("suspect", weight)
        guidance = 3.5 if name == "flux" else 1.0
        pipeline(**make_call_options(), **steps, guidance_scale=guidance, output_type="latent")
    noisy, expected = map(torch.stack, zip(*recorded, strict=True))
    levels = torch.full((2,), 0.5 if is_flow else 1.0)
    actual = model.predict_clean_latents(
        PROMPTS, noisy, levels, AdapterMixture.from_adapter(adapter, [1.0, -1.0])
    )
    swapped = model.predict_clean_latents(
        PROMPTS, noisy, levels, AdapterMixture.from_adapter(adapter, [-1.0, 1.0])
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    assert (swapped - expected).abs().max() > 0.05
