"""Diffusion families and their files. To add a family, list a subclass in FAMILIES."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.errors import BaseModelError

PromptEmbeddings = tuple[Tensor, ...]
"""Token embeddings [prompts, tokens, width], then any pooled embeddings [prompts, width]."""

_CLIP = "CLIPTextModel"
_PROJECTED_CLIP = "CLIPTextModelWithProjection"
T5_ENCODER = "T5EncoderModel"
_FLOW_SHIFT = 3.0
"""The value of SD3, and close to that of Flux at its native image size."""
MODEL_INDEX_FILE = "model_index.json"
SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
HALF_VARIANT = "fp16"

_ENCODER_NAMES = ("text_encoder", "text_encoder_2", "text_encoder_3")
SAFETENSORS_FORMATS = ("safetensors", "safetensors.index.json", f"{HALF_VARIANT}.safetensors")


class StableDiffusion:
    """Versions 1 and 2, and the defaults of other families. An instance wraps a loaded pipeline."""

    name = "sd"
    """Hashed into keys, so it must not change."""
    pipeline_class_prefix = "StableDiffusion"
    denoiser_name = "unet"
    denoiser_class = "UNet2DConditionModel"
    encoder_classes: tuple[str, ...] = (_CLIP,)
    options: ClassVar[dict[str, Any]] = {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    """Default arguments of the pipeline. A component that is None here is optional."""
    index_flags: tuple[str, ...] = ()
    """Boolean arguments that are read from model_index.json, and are True by default."""
    guidance = 3.0
    """Low, since more guidance oversaturates the colors of a target image."""

    def __init__(self, components: dict[str, Any]) -> None:
        import diffusers  # It takes seconds to import, and a text model does not need it.

        prefix = self.pipeline_class_prefix
        self.pipeline = getattr(diffusers, f"{prefix}Pipeline")(**components)
        self.image_to_image = getattr(diffusers, f"{prefix}Img2ImgPipeline")(**components)
        for pipeline in (self.pipeline, self.image_to_image):
            pipeline.set_progress_bar_config(disable=True)
        self.denoiser = components[self.denoiser_name]
        default_size = getattr(self.pipeline, "default_sample_size", None)  # Absent in SD 1 and 2.
        self.latent_size = int(default_size or self.denoiser.config.sample_size)
        self.schedule = NoiseSchedule("flow")
        if self.denoiser_name == "unet":
            config = self.pipeline.scheduler.config
            prediction = config.get("prediction_type", "epsilon")
            if "beta_schedule" not in config or prediction not in ("epsilon", "v_prediction"):
                raise BaseModelError("its scheduler is neither for noise nor for v prediction")
            alphas_cumprod = diffusers.DDPMScheduler.from_config(config).alphas_cumprod
            self.schedule = NoiseSchedule(prediction, alphas_cumprod.to(self.denoiser.device))

    def encode_prompts(self, prompts: list[str]) -> PromptEmbeddings:
        return (self.pipeline.encode_prompt(prompts, self.denoiser.device, 1, False)[0],)

    def run_denoiser(self, latents: Tensor, timesteps: Tensor, text: PromptEmbeddings) -> Any:
        """Return the output for `latents` [rows, channels, height, width], in the same shape."""
        return self.denoiser(latents, timesteps, text[0]).sample


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    pipeline_class_prefix = "StableDiffusionXL"
    encoder_classes = (_CLIP, _PROJECTED_CLIP)
    options: ClassVar = {"add_watermarker": False}
    index_flags = ("force_zeros_for_empty_prompt",)

    def encode_prompts(self, prompts: list[str]) -> PromptEmbeddings:
        outputs = self.pipeline.encode_prompt(prompts, do_classifier_free_guidance=False)
        return outputs[0], outputs[2]

    def run_denoiser(self, latents: Tensor, timesteps: Tensor, text: PromptEmbeddings) -> Any:
        size = [length * self.pipeline.vae_scale_factor for length in latents.shape[2:]]
        uncropped = torch.tensor([[*size, 0, 0, *size]] * len(latents), device=latents.device)
        conditions = {"text_embeds": text[1], "time_ids": uncropped}
        return self.denoiser(latents, timesteps, text[0], added_cond_kwargs=conditions).sample


class StableDiffusion3(StableDiffusion):
    name = "sd3"
    pipeline_class_prefix = "StableDiffusion3"
    denoiser_name = "transformer"
    denoiser_class = "SD3Transformer2DModel"
    encoder_classes = (_PROJECTED_CLIP, _PROJECTED_CLIP, T5_ENCODER)
    options: ClassVar = {"text_encoder_3": None, "tokenizer_3": None}

    def encode_prompts(self, prompts: list[str]) -> PromptEmbeddings:
        encode_prompt = self.pipeline.encode_prompt
        outputs = encode_prompt(prompts, None, None, do_classifier_free_guidance=False)
        return outputs[0], outputs[2]

    def run_denoiser(self, latents: Tensor, timesteps: Tensor, text: PromptEmbeddings) -> Any:
        return self.denoiser(latents, *text, timestep=timesteps).sample


class Flux(StableDiffusion):
    name = "flux"
    pipeline_class_prefix = "Flux"
    denoiser_name = "transformer"
    denoiser_class = "FluxTransformer2DModel"
    encoder_classes = (_CLIP, T5_ENCODER)
    options: ClassVar = {}
    guidance = 3.5

    def encode_prompts(self, prompts: list[str]) -> PromptEmbeddings:
        return tuple(self.pipeline.encode_prompt(prompts)[:2])

    def run_denoiser(self, latents: Tensor, timesteps: Tensor, text: PromptEmbeddings) -> Any:
        patches = functional.pixel_unshuffle(latents, 2)
        axes = (torch.arange(count).float() for count in (1, *patches.shape[2:]))
        positions = torch.cartesian_prod(*axes).to(latents.device)
        is_guided = self.denoiser.config.guidance_embeds
        predicted = self.denoiser(
            patches.flatten(2).mT,
            *text,
            timestep=timesteps / 1000,
            guidance=torch.full_like(timesteps, self.guidance) if is_guided else None,
            img_ids=positions,
            txt_ids=positions.new_zeros(text[0].shape[1], 3),
        ).sample
        return functional.pixel_shuffle(predicted.mT.reshape(patches.shape), 2)


FAMILIES = (StableDiffusion, StableDiffusionXL, StableDiffusion3, Flux)


@dataclass(frozen=True, eq=False)
class NoiseSchedule:
    """Maps noise levels to timesteps: near 0 is a clean image and 1 is pure noise."""

    prediction: Literal["epsilon", "v_prediction", "flow"]
    alphas_cumprod: Tensor | None = None
    """[timesteps]. None for flow matching."""

    def compute_timesteps(self, levels: Tensor) -> Tensor:
        if self.alphas_cumprod is None:
            return 1000 * _FLOW_SHIFT * levels / (1 + (_FLOW_SHIFT - 1) * levels)
        return (levels * len(self.alphas_cumprod)).round().clamp(min=1) - 1

    def compute_coefficients(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients of the clean latent and of the noise, both [rows, 1, 1, 1]."""
        timesteps = self.compute_timesteps(levels).view(-1, 1, 1, 1)
        if self.alphas_cumprod is None:
            return 1 - timesteps / 1000, timesteps / 1000
        power = self.alphas_cumprod[timesteps.long()]
        return power.sqrt(), (1 - power).sqrt()

    def add_noise(self, clean: Tensor, noise: Tensor, levels: Tensor) -> Tensor:
        signal, sigma = self.compute_coefficients(levels)
        return signal * clean + sigma * noise

    def predict_clean(self, noisy: Tensor, predicted: Tensor, levels: Tensor) -> Tensor:
        """Convert a denoiser's output `predicted` to the clean latent that it implies."""
        signal, sigma = self.compute_coefficients(levels)
        if self.prediction == "epsilon":
            return (noisy - sigma * predicted) / signal
        return (noisy if self.prediction == "flow" else signal * noisy) - sigma * predicted

    def compute_error(self, clean: Tensor, target: Tensor, levels: Tensor) -> Tensor:
        """Return the mean squared velocity error [rows], which is comparable across levels."""
        _, sigma = self.compute_coefficients(levels)
        return ((clean - target) / sigma).square().mean(dim=(1, 2, 3))


def read_index(path: Path) -> tuple[type[StableDiffusion], list[str]]:
    """Return the family, and the names of its networks: the denoiser, the VAE, then encoders."""
    try:
        index = json.loads(path.read_bytes())
        name = str(index["_class_name"])
    except (ValueError, KeyError, TypeError) as error:
        raise BaseModelError(f"the base's {MODEL_INDEX_FILE} names no pipeline") from error
    families = {f"{family.pipeline_class_prefix}Pipeline": family for family in FAMILIES}
    if name not in families:
        supported = ", ".join(families)
        raise BaseModelError(f"{name[:80]} is not supported: a base must be one of {supported}")
    family = families[name]
    encoders = [
        encoder
        for encoder in _ENCODER_NAMES[: len(family.encoder_classes)]
        if encoder not in family.options or index.get(encoder) not in (None, [None, None])
    ]
    return family, [family.denoiser_name, "vae", *encoders]


def get_tokenizer_name(network: str) -> str | None:
    is_encoder = network.startswith("text_encoder")
    return network.replace("text_encoder", "tokenizer") if is_encoder else None


def list_pipeline_files(
    name: str, index: Path, available: Collection[str], tokenizer_files: Collection[str]
) -> list[str]:
    """List every file that is loaded, except the shards that a weights index names."""
    files = [MODEL_INDEX_FILE, SCHEDULER_CONFIG]
    for network in read_index(index)[1]:
        tokenizer = get_tokenizer_name(network)
        weights_prefix = "model" if tokenizer else "diffusion_pytorch_model"
        weights = [f"{network}/{weights_prefix}.{suffix}" for suffix in SAFETENSORS_FORMATS]
        weights.append(f"{network}/{'pytorch_model' if tokenizer else weights_prefix}.bin")
        files.append(f"{network}/config.json")
        files.append(next((path for path in weights if path in available), weights[0]))
        if tokenizer:
            paths = [f"{tokenizer}/{file}" for file in tokenizer_files]
            present = [path for path in paths if path in available]
            files += present or [f"{tokenizer}/tokenizer_config.json"]
    if missing := [file for file in files if file not in available]:
        raise BaseModelError(f"{name} is not a complete pipeline: it lacks {missing[0]}")
    return files
