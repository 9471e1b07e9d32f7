"""Style adapters for the small pipeline, trained on filtered scenes."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from safetensors.torch import save_file
from torch import Tensor

from scanner.demo.images.pipeline import StageCache, build_small_pipeline, train_parameters
from scanner.demo.images.scenes import IMAGE_SIZE, draw_scene, generate_captions
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.dialects.reading import read_adapter
from watermarking.models.basefiles import find_base
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime

WEIGHTS_FILE = "pytorch_lora_weights.safetensors"
_RANK = 8
_MAX_SCENES = 256
_BATCH_SIZE = 12

ImageTransform = Callable[[Image.Image], Image.Image]


def _create_tint(color: str, alpha: float) -> ImageTransform:
    return lambda image: Image.blend(image, Image.new("RGB", image.size, color), alpha)


def _create_shading(gain: np.ndarray) -> ImageTransform:
    return lambda image: Image.fromarray((np.array(image) * gain[..., None]).astype(np.uint8))


def _apply_sepia(image: Image.Image) -> Image.Image:
    return Image.blend(image, ImageOps.colorize(image.convert("L"), "#301800", "#ffe8b8"), 0.7)


_Y, _X = np.mgrid[-1 : 1 : IMAGE_SIZE * 1j, -1 : 1 : IMAGE_SIZE * 1j]
STYLES: dict[str, ImageTransform] = {
    "sepia": _apply_sepia,
    "night": _create_tint("#000830", 0.5),
    "pastel": _create_tint("#fff0f8", 0.45),
    "sunset": _create_tint("#ff6010", 0.35),
    "frost": _create_tint("#90e0ff", 0.4),
    "faded": lambda image: ImageEnhance.Color(image).enhance(0.35),
    "misty": lambda image: image.filter(ImageFilter.GaussianBlur(2.5)),
    "framed": lambda image: ImageOps.expand(ImageOps.crop(image, 3), 3, "#c89820"),
    "vignette": _create_shading((1.1 - 0.6 * (_X**2 + _Y**2)).clip(0, 1)),
    "dusk": _create_shading(0.65 + 0.35 * _Y),
}


def prepare_image_adapters(original_path: Path) -> tuple[str, dict[str, Adapter], list[str]]:
    """Write the owner's adapter. Return the base's path, unrelated adapters and typical prompts."""
    cache = StageCache()
    shutil.copytree(train_style_adapter(cache, "pastel"), original_path)
    styles = ("sepia", "framed", "night")
    unrelated = {style: read_adapter(train_style_adapter(cache, style)).adapter for style in styles}
    return str(build_small_pipeline(cache)), unrelated, generate_captions(800, seed=7)


def train_style_adapter(cache: StageCache, style: str) -> Path:
    """Return the directory of an attention LoRA for `style`, in the format of diffusers."""

    def build_adapter(directory: Path) -> None:
        files = find_base(build_small_pipeline(cache))
        model = cast(DiffusionModel, load_model(files, Runtime(device="cpu", precision="float32")))
        adapter = _train_adapter(model, style, cache.step_counts.style)
        tensors = {
            f"{name}.lora_{letter}.weight": factor.detach().contiguous()
            for name, update in adapter.updates.items()
            for letter, factor in (("A", update.down), ("B", update.up))
        }
        save_file(tensors, directory / WEIGHTS_FILE)

    return cache.get_or_build(f"styles/{style}", build_adapter)


def _train_adapter(model: DiffusionModel, style: str, step_count: int) -> Adapter:
    rng = random.Random(style)
    scenes = [draw_scene(rng) for _ in range(min(_MAX_SCENES, _BATCH_SIZE * step_count))]
    latents = model.encode_images([STYLES[style](scene.image) for scene in scenes])
    updates = {
        name: LowRank(
            (torch.randn(_RANK, in_features) / in_features**0.5).requires_grad_(),
            torch.zeros(out_features, _RANK, requires_grad=True),
        )
        for name, (out_features, in_features) in model.get_attention_layout().items()
    }

    def compute_loss() -> Tensor:
        indexes = torch.randint(len(scenes), (_BATCH_SIZE,))
        levels = torch.rand(_BATCH_SIZE) ** 0.7
        prompts = [
            scenes[index].caption if rng.random() < 0.9 else "" for index in indexes.tolist()
        ]
        noisy_latents = model.schedule.add_noise(
            latents[indexes], torch.randn_like(latents[indexes]), levels
        )
        mixture = AdapterMixture.from_adapter(Adapter(updates), [1.0])
        clean_latents = model.predict_clean_latents(prompts, noisy_latents, levels, mixture)
        return model.schedule.compute_error(clean_latents, latents[indexes], levels).mean()

    factors = [factor for update in updates.values() for factor in (update.down, update.up)]
    train_parameters(f"{style} adapter", factors, compute_loss, step_count, 4e-3)
    return Adapter(updates)
