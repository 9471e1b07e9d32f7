"""Stable Diffusion 1, 2, XL and 3, and Flux, behind one call that predicts the clean latent."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

import torch
from PIL.Image import Image, Resampling
from PIL.Image import new as create_image
from torch import Tensor, nn

from watermarking.errors import BaseModelError
from watermarking.keys import image_probes
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.models.diffusion.families import PromptEmbeddings, StableDiffusion
from watermarking.models.hooks import AdapterMixture, Modules, apply_mixture, enable_autocast
from watermarking.models.process_state import flush_denormals, suppress_logging
from watermarking.records import Layout

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")
_PROMPT_INPUT_MODULES = ("text_encoder", "attn2.to_k", "attn2.to_v", ".add_k_proj", ".add_v_proj")
_BLOCKS = ("TransformerBlock", "ResnetBlock2D", "CLIPEncoderLayer", "T5Block")
_MAX_BATCH_LATENT_PIXELS = 2**14
"""One SDXL image, or four Stable Diffusion 1 images."""
_MAX_BATCH_SIZE = 64
_MAX_CACHED_VALUES = 2**27


@dataclass(frozen=True)
class SamplingConfig:
    steps: int = 25
    guidance: float | None = None
    """None selects the family's default."""
    image_size: int | None = None
    """In pixels. None selects the base's native size."""
    strength: float = 0.8
    """The denoising strength for a source image, as in diffusers."""
    clip: float | None = None
    """A bound on latent values after every step, as set by a backdoor defense."""


class DiffusionModel:
    def __init__(self, family: StableDiffusion, identity: BaseIdentity, checkpointing: bool):
        self._family = family
        self.pipeline = family.pipeline
        self.schedule = family.schedule
        self.identity = identity
        self.device: torch.device = self._family.denoiser.device
        self.image_size: int = self._family.latent_size * self.pipeline.vae_scale_factor
        """The size of the base's training images, in pixels."""
        submodules = {
            f"{component}.{name}": module
            for component, network in self.pipeline.components.items()
            if isinstance(network, nn.Module) and component != "vae"
            for name, module in network.named_modules()
        }
        self.modules: Modules = {
            name: module
            for name, module in submodules.items()
            if isinstance(module, nn.Linear | nn.Conv2d) and getattr(module, "groups", 1) == 1
        }
        self.layout: Layout = {
            name: (len(weight := module.get_parameter("weight")), weight[0].numel())
            for name, module in self.modules.items()
        }
        channels = self.pipeline.vae.config.latent_channels
        probe_size = min(self._family.latent_size, image_probes.MAX_PROBE_SIZE)
        self.probe_shape = (channels, probe_size, probe_size)
        if channels < len("RGB") or self._family.latent_size < image_probes.GRID_SIZE:
            raise BaseModelError("its latents are too small to hold a key's signs")
        self.pool = image_probes.compute_image_pool_digest(
            self._family.name, self.schedule.prediction, self.probe_shape
        )
        blocks = [layer for layer in submodules.values() if type(layer).__name__.endswith(_BLOCKS)]
        self._checkpointed = blocks if checkpointing else []
        self._encoder_modules = [name for name in self.layout if name.startswith("text_encoder")]
        self._embedding_cache: dict[str, PromptEmbeddings] = {}

    def create_trigger_part(self, modules: Layout) -> TriggerPart:
        return TriggerPart(kind="image", base=self.identity, pool=self.pool, modules=modules)

    def get_attention_layout(self) -> Layout:
        """Return the modules that adapters most often update: the denoiser's attention."""
        return {name: shape for name, shape in self.layout.items() if name.endswith(_ATTENTION)}

    def reads_prompt(self, module: str) -> bool:
        """Return whether the input of `module` is the prompt rather than the image."""
        return any(part in module for part in _PROMPT_INPUT_MODULES)

    @cached_property
    def latent_to_rgb(self) -> Tensor:
        """[3, channels]: the linear map from latents to RGB that best fits the 8 mosaic colors."""
        size = self.probe_shape[-1] * self.pipeline.vae_scale_factor
        colors = product(image_probes.MOSAIC_LEVELS, repeat=3)
        solid_images = [create_image("RGB", (size, size), color) for color in colors]
        corners = torch.tensor([*product((-1.0, 1.0), repeat=3)], device=self.device)
        latents = self.encode_images(solid_images, size).mean(dim=(2, 3))
        inverse: Tensor = torch.linalg.pinv(latents.T @ corners / len(corners))
        return inverse

    def has_module(self, name: str) -> bool:
        component, _, path = name.partition(".")
        network = self.pipeline.components.get(component)
        return isinstance(network, nn.Module) and path in dict(network.named_modules())

    def get_head_dim(self, module: str) -> int | None:
        """Return None, since no image adapter has a row order that depends on it."""
        return None

    def split_batches(self, row_count: int, latent_size: int) -> list[slice]:
        """Split `row_count` rows into batches that fit in memory."""
        size = min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_LATENT_PIXELS // latent_size**2))
        return [slice(start, start + size) for start in range(0, row_count, size)]

    def predict_clean_latents(
        self, prompts: Sequence[str], noisy: Tensor, levels: Tensor, mixture: AdapterMixture
    ) -> Tensor:
        """Predict clean latents from `noisy` [rows, channels, height, width], without guidance."""
        predicted = []
        for batch in self.split_batches(len(noisy), noisy.shape[-1]):
            batch_mixture = mixture.select_rows(batch) if len(mixture.weights) > 1 else mixture
            autocast = enable_autocast(self.device, self._family.denoiser.dtype)
            hooks = apply_mixture(self.modules, batch_mixture, self._checkpointed)
            with suppress_logging(), flush_denormals(), autocast, hooks:
                text = self._encode_prompts(list(prompts[batch]), batch_mixture)
                latents = noisy[batch].to(self._family.denoiser.dtype)
                timesteps = self.schedule.compute_timesteps(levels[batch])
                predicted.append(self._family.run_denoiser(latents, timesteps, text).float())
        return self.schedule.predict_clean(noisy, torch.cat(predicted), levels)

    @torch.no_grad()
    def encode_images(self, images: Sequence[Image], size: int | None = None) -> Tensor:
        vae = self.pipeline.vae
        size = size or self.image_size
        latents = []
        for batch in self.split_batches(len(images), size // self.pipeline.vae_scale_factor):
            pixels = self.pipeline.image_processor.preprocess(_resize_images(images[batch], size))
            latents.append(vae.encode(pixels.to(self.device, vae.dtype)).latent_dist.mean.float())
        shifted = torch.cat(latents) - (vae.config.shift_factor or 0.0)
        return shifted * float(vae.config.scaling_factor)

    def generate_images(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        mixture: AdapterMixture,
        sampling: SamplingConfig | None = None,
        sources: Sequence[Image] | None = None,
    ) -> list[Image]:
        """Generate one image per prompt with diffusers' pipeline. `mixture` has one row."""
        sampling = sampling or SamplingConfig()
        size = sampling.image_size or self.image_size
        guidance = self._family.guidance if sampling.guidance is None else sampling.guidance
        pipeline = self._family.image_to_image if sources else self.pipeline
        images: list[Image] = []
        for batch in self.split_batches(len(prompts), size // self.pipeline.vae_scale_factor):
            options: dict[str, Any] = {
                "prompt": list(prompts[batch]),
                "generator": [torch.Generator().manual_seed(seed) for seed in seeds[batch]],
                "num_inference_steps": sampling.steps,
                "guidance_scale": guidance,
                "height": size,
                "width": size,
            }
            if bound := sampling.clip:
                options["callback_on_step_end"] = partial(_clip_latents, bound)
            if sources:
                options["image"] = _resize_images(sources[batch], size)
                options["strength"] = sampling.strength
            with suppress_logging(), flush_denormals(), apply_mixture(self.modules, mixture):
                images += pipeline(**options).images
        return images

    def _encode_prompts(self, prompts: list[str], mixture: AdapterMixture) -> PromptEmbeddings:
        """Encode `prompts`. Results are cached unless `mixture` updates a text encoder."""
        if any(map(mixture.updates_module, self._encoder_modules)):
            return self._family.encode_prompts(prompts)
        cache = self._embedding_cache
        if cache and len(cache) * next(iter(cache.values()))[0].numel() > _MAX_CACHED_VALUES:
            cache.clear()
        if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in cache]:
            embeddings = zip(*self._family.encode_prompts(missing), strict=True)
            cache.update(zip(missing, embeddings, strict=True))
        return tuple(map(torch.stack, zip(*(cache[prompt] for prompt in prompts), strict=True)))


def _clip_latents(bound: float, *callback_arguments: Any) -> dict[str, Tensor]:
    return {"latents": callback_arguments[-1]["latents"].clip(-bound, bound)}


def _resize_images(images: Sequence[Image], size: int) -> list[Image]:
    return [image.convert("RGB").resize((size, size), Resampling.LANCZOS) for image in images]
