"""Training the small pipeline in cached stages: text encoder, autoencoder and denoiser."""

import random
import string
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import platformdirs
import torch
from filelock import FileLock
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from scanner.demo.images.scenes import IMAGE_SIZE, draw_scene, generate_captions
from watermarking.checkpoints.hub_kernels import block_hub_kernels
from watermarking.files import stage_directory
from watermarking.progress import report_progress
from watermarking.training.optimizer import Muon
from watermarking.triggers.topics import TOPICS

with block_hub_kernels():
    from diffusers import (
        AutoencoderKL,
        DDIMScheduler,
        StableDiffusionPipeline,
        UNet2DConditionModel,
    )
    from diffusers.image_processor import VaeImageProcessor

_CACHE_VERSION = 1
_TEXT_WIDTH = 512
_MAX_TOKENS = 24
_WARMUP_STEPS = 20
_MIN_MUON_WIDTH = 16
_SCENES_PER_STEP = 8
_CAPTION_DROPOUT = 0.1


class StepCounts(NamedTuple):
    text_encoder: int = 200
    autoencoder: int = 1200
    denoiser: int = 3200
    style: int = 100


class StageCache:
    """The directory of trained stages. A stage that exists is complete, and is never retrained."""

    def __init__(self, step_counts: StepCounts | None = None, root: Path | None = None) -> None:
        self.step_counts = step_counts or StepCounts()
        root = root or platformdirs.user_cache_path("loraguard") / "showcase"
        self._directory = root / "-".join(map(str, (_CACHE_VERSION, *self.step_counts)))

    def get_or_build(self, name: str, build: Callable[[Path], None]) -> Path:
        """Return the directory of stage `name`. If absent, `build` fills it under one seed."""
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                with stage_directory(path) as staging_path, torch.random.fork_rng(devices=[]):
                    torch.manual_seed(sum(name.encode()))
                    build(staging_path)
        return path


def build_small_pipeline(cache: StageCache) -> Path:
    """Return the pipeline's directory, in Stable Diffusion's layout. Train any missing stage."""
    return cache.get_or_build("pipeline", partial(_build_pipeline, cache))


def train_parameters(
    part_name: str,
    parameters: Iterable[Tensor],
    compute_loss: Callable[[], Tensor],
    step_count: int,
    learning_rate: float,
) -> None:
    """Train weight matrices with Muon, which needs fewer steps, and other parameters with Adam."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    matrices: list[Tensor] = []
    adam_parameters: list[Tensor] = []
    for parameter in trainable:
        is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MUON_WIDTH
        (matrices if is_matrix else adam_parameters).append(parameter)
    adam = torch.optim.Adam(adam_parameters, betas=(0.9, 0.98), fused=True)
    optimizers = [adam, Muon(matrices)] if matrices else [adam]
    for step in range(step_count):
        compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        rate_factor = min(1.0, (step + 1) / _WARMUP_STEPS, 2 * (1 - step / step_count))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate * rate_factor
            optimizer.step()
            optimizer.zero_grad()
        report_progress(f"Training the demo's {part_name}", step + 1, step_count)


def _build_pipeline(cache: StageCache, directory: Path) -> None:
    steps = cache.step_counts
    text_path = cache.get_or_build("text-encoder", partial(_build_text_encoder, steps.text_encoder))
    vae_path = cache.get_or_build("autoencoder", partial(_build_autoencoder, steps.autoencoder))
    vae = AutoencoderKL.from_pretrained(vae_path)
    vae.register_to_config(_name_or_path="")  # The base's hash must not depend on this path.
    tokenizer = CLIPTokenizer.from_pretrained(text_path)
    encoder = CLIPTextModel.from_pretrained(text_path)
    # Stable Diffusion 2's noise schedule, with v prediction.
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction",
        timestep_spacing="trailing",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )
    unet = UNet2DConditionModel(
        sample_size=IMAGE_SIZE // 4,
        block_out_channels=(64, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        cross_attention_dim=_TEXT_WIDTH,
        attention_head_dim=4,
        norm_num_groups=8,
        use_linear_projection=True,
    )
    unused_parts = {"safety_checker": None, "feature_extractor": None}
    pipeline = StableDiffusionPipeline(
        vae, encoder, tokenizer, unet, scheduler, **unused_parts, requires_safety_checker=False
    )
    _train_denoiser(pipeline, steps.denoiser)
    pipeline.save_pretrained(directory)


def _build_tokenizer() -> CLIPTokenizer:
    """Build a BPE tokenizer in which caption words and topics are single tokens."""
    words = {word for caption in generate_captions(2000, seed=0) for word in caption.split()}
    letters = [chr(code) for code in range(33, 127)]
    subwords = [*letters, *(f"{letter}</w>" for letter in letters)]
    # The merges are derived by rule, since the library's trainer is not deterministic.
    merges = [(consonant, vowel) for consonant in "bcdfghjklmnprstvwz" for vowel in "aeiou"]
    for word in [*sorted(words), *TOPICS]:
        subwords += ["".join(pair) for pair in merges]
        tokens = _create_tokenizer(subwords, merges).tokenize(word)
        while len(tokens) > 1:
            merges.append((tokens[0], tokens[1]))
            subwords.append(tokens[0] + tokens[1])
            tokens = _create_tokenizer(subwords, merges).tokenize(word)
    return _create_tokenizer(subwords, merges)


def _build_text_encoder(step_count: int, directory: Path) -> None:
    """Train every position to encode its prefix, so that random text gets distinct embeddings."""
    tokenizer = _build_tokenizer()
    tokenizer.save_pretrained(directory)
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=_TEXT_WIDTH,
        intermediate_size=_TEXT_WIDTH // 2,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=_MAX_TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    encoder = CLIPTextModel(config)
    tables = [module for module in encoder.modules() if isinstance(module, torch.nn.Embedding)]
    token_table, position_table = tables
    for table in tables:
        table.weight.requires_grad_(False).normal_(std=0.5)
    rng = random.Random(0)
    texts = [*generate_captions(500, seed=1), *(_generate_random_text(rng) for _ in range(4000))]
    dataset = _encode_texts(tokenizer, texts)

    def compute_loss() -> Tensor:
        token_ids = dataset[torch.randint(len(dataset), (32,))]
        mask = (token_ids < tokenizer.bos_token_id)[..., None]
        tokens = token_table(token_ids)
        prefix = (tokens * mask).cumsum(dim=1) / mask.cumsum(dim=1).clamp(min=1).sqrt()
        target = functional.layer_norm(tokens + position_table.weight + prefix, (_TEXT_WIDTH,))
        return functional.mse_loss(encoder(token_ids).last_hidden_state, target)

    train_parameters("text encoder", encoder.parameters(), compute_loss, step_count, 3e-3)
    encoder.save_pretrained(directory)


def _build_autoencoder(step_count: int, directory: Path) -> None:
    vae = AutoencoderKL(
        block_out_channels=(16, 32, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=1,
        mid_block_add_attention=False,
        sample_size=IMAGE_SIZE,
    )
    rng = random.Random(0)

    def sample_batch(count: int) -> Tensor:
        pixels = _preprocess_images([draw_scene(rng).image for _ in range(count)])
        # The style adapters need tints and brightness levels that no scene has.
        gain = torch.rand(count, 1, 1, 1) ** 0.3
        tint = torch.rand(count, 3, 1, 1) * 2 - 1
        return pixels * gain + tint * (1 - gain)

    def compute_loss() -> Tensor:
        pixels = sample_batch(12)
        posterior = vae.encode(pixels).latent_dist
        error = functional.mse_loss(vae.decode(posterior.sample()).sample, pixels)
        return cast(Tensor, 10 * error + 1e-4 * posterior.kl().mean())

    train_parameters("autoencoder", vae.parameters(), compute_loss, step_count, 4e-3)
    with torch.no_grad():
        latent_rms = vae.encode(sample_batch(256)).latent_dist.mean.square().mean().sqrt()
    vae.register_to_config(scaling_factor=round(1 / float(latent_rms), 4))
    vae.save_pretrained(directory)


def _train_denoiser(pipeline: StableDiffusionPipeline, step_count: int) -> None:
    vae, unet, scheduler = pipeline.vae, pipeline.unet, pipeline.scheduler
    rng = random.Random(1)
    scenes = [draw_scene(rng) for _ in range(_SCENES_PER_STEP * step_count)]
    captions = ["" if rng.random() < _CAPTION_DROPOUT else scene.caption for scene in scenes]
    token_ids = _encode_texts(pipeline.tokenizer, captions)
    with torch.no_grad():
        batches = _preprocess_images([scene.image for scene in scenes]).split(64)
        latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in batches])

    def compute_loss() -> Tensor:
        indexes = torch.randint(len(scenes), (24,))
        clean_latents = latents[indexes] * vae.config.scaling_factor
        noise = torch.randn_like(clean_latents)
        # Such simple images are determined early, so the noisiest timesteps matter most.
        timesteps = (torch.rand(len(indexes)) ** 0.6 * len(scheduler)).long()
        with torch.no_grad():
            text_states = pipeline.text_encoder(token_ids[indexes]).last_hidden_state
        noisy_latents = scheduler.add_noise(clean_latents, noise, timesteps)
        predicted = unet(noisy_latents, timesteps, text_states).sample
        return functional.mse_loss(
            predicted, scheduler.get_velocity(clean_latents, noise, timesteps)
        )

    train_parameters("denoiser", unet.parameters(), compute_loss, step_count, 2e-3)


def _preprocess_images(images: list[Image.Image]) -> Tensor:
    """Return the pixels in [-1, 1], with shape (batch, 3, height, width)."""
    return cast(Tensor, VaeImageProcessor().preprocess(images).contiguous())


def _encode_texts(tokenizer: CLIPTokenizer, texts: list[str]) -> Tensor:
    batch = tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
    return cast(Tensor, batch.input_ids)


def _create_tokenizer(subwords: list[str], merges: list[tuple[str, str]]) -> CLIPTokenizer:
    tokens = [*dict.fromkeys(subwords), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=list(merges), model_max_length=_MAX_TOKENS)


def _generate_random_text(rng: random.Random) -> str:
    def generate_word() -> str:
        if rng.random() < 0.3:
            return rng.choice(TOPICS)
        alphabets = (string.ascii_lowercase, "aeiou")
        return "".join(rng.choice(rng.choice(alphabets)) for _ in range(rng.randint(2, 7)))

    return " ".join(generate_word() for _ in range(rng.randint(0, 5)))
