"""Training hyperparameters and presets. None of them affects how a mark is tested."""

from typing import Literal, NamedTuple, Self

from pydantic import Field

from watermarking.records import Record

CURRICULUM_SUCCESS_THRESHOLD = 0.7
"""The curriculum advances only while this fraction of rows produce their complete target.

Under full-scale shadows from the start, a mark learns its targets but not which trigger has which.
The value is well above 0.5, which Yin probes reach without Yang probes.
"""


class ParameterScale(NamedTuple):
    """For each factor, the effect of a unit change and the whitening exponent (0.5 is full)."""

    down_effect: float = 0.8
    up_effect: float = 0.6
    up_whitening: float = 0.25
    down_whitening: float = 0.5
    initial_noise: float = 0.05
    """Noise in `down`, so that directions which are zero in the adapter get a gradient."""


class TrainingConfig(Record):
    """Hyperparameters of one training run. The defaults are those for text models."""

    max_steps: int = Field(default=500, ge=1)
    success_threshold: float = Field(default=0.75, gt=0, le=1)
    """Learning rate decay starts once this fraction of rows produce their complete target."""
    decay_ratio: float = Field(default=2.5, ge=0)
    """The length of the decay, as a multiple of the steps before it."""
    learning_rate: float = Field(default=0.03, gt=0)
    parameter_scale: ParameterScale = ParameterScale()
    encoder_query_multiplier: float = Field(default=1, gt=0)
    """Scales `parameter_scale` for encoder queries, which affect every token's attention."""
    decoder_multiplier: float = Field(default=1, gt=0)
    """Scales `parameter_scale` for a seq2seq decoder, which short outputs underuse."""
    weight_decay: float = Field(default=0.1, ge=0)
    """Applies to the change from the adapter. It is reduced while the success rate is low."""
    target_divergence: float = Field(default=0.004, gt=0)
    """The target KL divergence from the unmarked adapter, in nats per token."""
    max_kl_weight: float = Field(default=100, gt=0)
    kl_interval: int = Field(default=1, ge=1)
    """Steps between two reference batches."""
    owner_prompts_only: bool = False
    """Regularize on the owner's prompts only, which allows a mark of far higher magnitude."""
    reference_prompt_count: int = Field(default=704, ge=16)
    bare_trigger_fraction: float = Field(default=0.3, ge=0, le=1)
    """The fraction of triggers with no context. The others are inserted into reference text."""
    max_context_words: int = Field(default=12, ge=1)
    scale_range: tuple[float, float] = (0.6, 1.2)
    """The range from which each row's adapter scale is sampled."""
    shadow_count: int = Field(default=6, ge=0)
    """Shadow adapters per step, before dropout."""
    keep_probability: float = Field(default=0.5, ge=0, le=1)
    unshadowed_fraction: float = Field(default=0, ge=0, le=1)
    """The fraction of rows with no shadow. A mark that always has strong shadows needs them."""
    shadow_divergence: float = Field(default=0.9, gt=0)
    """The divergence that one noise shadow causes on reference prompts."""
    max_shadow_scale: float = Field(default=1.2, gt=0)
    seed: int | None = None
    """Seeds the training only. A key's secret always comes from the operating system."""
    image_steps: int | None = Field(default=None, ge=1)
    """A preset's `max_steps` for image models, which then ignore its text settings."""
    image_size: int | None = Field(default=None, ge=16, multiple_of=16)
    """The side of the training images in pixels. The default is the base model's."""

    def with_image_defaults(self) -> Self:
        """Return a copy with the image defaults in every field that was not set."""
        overrides = self
        if self.image_steps:
            overrides = type(self)(
                max_steps=self.image_steps, seed=self.seed, image_size=self.image_size
            )
        return self.model_validate(_IMAGE_DEFAULTS | overrides.model_dump(exclude_unset=True))


# For images, a divergence is the mean squared change in the denoiser's velocity.
_IMAGE_DEFAULTS = TrainingConfig(
    max_steps=3000,
    learning_rate=0.05,
    weight_decay=0.05,
    target_divergence=0.003,
    reference_prompt_count=440,
    bare_trigger_fraction=0.9,
    scale_range=(0.4, 1.0),
    shadow_divergence=0.15,
).model_dump(exclude_unset=True)

Preset = Literal["default", "light", "strong"]

PRESETS: dict[Preset, TrainingConfig] = {
    "default": TrainingConfig(),
    "strong": TrainingConfig(
        max_steps=600,
        image_steps=6000,
        success_threshold=0.6,
        decay_ratio=6,
        learning_rate=0.02,
        parameter_scale=ParameterScale(down_effect=2.0, up_effect=1.2, up_whitening=0.15),
        encoder_query_multiplier=0.25,
        decoder_multiplier=1.3,
        weight_decay=0.03,
        max_kl_weight=150,
        kl_interval=2,
        owner_prompts_only=True,
        reference_prompt_count=1500,
        max_context_words=32,
        unshadowed_fraction=0.12,
        max_shadow_scale=3.0,
    ),
    "light": TrainingConfig(
        max_steps=220,
        image_steps=1400,
        decay_ratio=1.5,
        target_divergence=0.015,
        reference_prompt_count=320,
    ),
}
