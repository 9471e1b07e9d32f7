"""The task of a marked adapter, for an attacker who has typical prompts but not the key."""

import random
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks.defenses import evaluate_onion, evaluate_rap
from watermarking.attacks.report import DefenseResult
from watermarking.keys.packets import Packet, list_probes
from watermarking.models.diffusion.model import DiffusionModel, SamplingConfig
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, TokenizedExample
from watermarking.training.config import TrainingConfig
from watermarking.training.covariances import ModuleCovariances
from watermarking.training.prompt_files import Example
from watermarking.training.shadows import make_noise_shadows
from watermarking.triggers.image.prompts import generate_prompts
from watermarking.triggers.image.reference import ImageReference, compute_psnr
from watermarking.triggers.image.rows import (
    TrainingRow,
    compute_mean_loss,
    make_denoising_loss,
    measure_covariances,
)
from watermarking.triggers.image.success import measure_success_rates
from watermarking.triggers.interface import SuccessRates
from watermarking.triggers.text import prompts, reference
from watermarking.triggers.text.success import compute_exact_matches

_MAX_EVALUATION_ROWS = 256
_MAX_EXAMPLES = _MAX_EVALUATION_ROWS + 1500
_REFERENCE_PROMPT_COUNT = 512
_MAX_ANSWER_TOKENS = 16
_MAX_CONTEXT_WORDS = 24
_TRAINING_BATCH_SIZE = 8
_EVALUATION_BATCH_SIZE = 32
_CONTEXTS_PER_PROBE = 3
_IGNORE_INDEX = -100
_IMAGE_PROMPT_COUNT = 224
_IMAGE_EVALUATION_ROWS = 48
_IMAGE_BATCH_SIZE = 4
_IMAGES_PER_POLARITY = 8


class TextTask:
    """The owner's labeled examples, or else the outputs that the marked adapter generates."""

    def __init__(
        self, model: TextModel, marked: Adapter, packets: Sequence[Packet], data: Sequence[Example]
    ) -> None:
        self._model = model
        self._marked = marked
        self._rng = rng = random.Random(0)
        labeled = [example for example in data if example.answer]
        is_labeled = len(labeled) > max(1, len(data) // 2)
        examples = labeled if is_labeled else [Example(example.prompt) for example in data]
        if not examples:
            generated = prompts.generate_prompts(model, _REFERENCE_PROMPT_COUNT, rng)
            examples = [*map(Example, generated)]
        examples = rng.sample(examples, min(len(examples), _MAX_EXAMPLES))
        rows = self._tokenize_examples(examples)
        texts = [example.prompt for example in examples]
        split = min(_MAX_EVALUATION_ROWS, len(examples) // 2)
        self._evaluation_rows = sorted(rows[:split], key=lambda row: len(row.prompt))
        self._training_rows = rows[split:]
        self._reference_prompts = texts[split:][:_REFERENCE_PROMPT_COUNT]
        self._contexts = [" ".join(text.split()[:_MAX_CONTEXT_WORDS]) for text in texts[:split]]
        self._triggered_prompts: dict[str, list[str]] = {"yang": [], "yin": []}
        self._triggered_rows: dict[str, list[TokenizedExample]] = {"yang": [], "yin": []}
        for probe in list_probes(packets) * _CONTEXTS_PER_PROBE:
            trigger = model.pool.to_text(probe.trigger)
            text = prompts.insert_trigger(model, trigger, rng.choice(self._contexts), rng)
            target = model.pool.to_tokens(probe.target)
            row = TokenizedExample(model.encode_user_prompt(text), target)
            self._triggered_prompts[probe.polarity].append(text)
            self._triggered_rows[probe.polarity].append(row)
        source = "your answers" if is_labeled else "the marked adapter's own answers"
        self.quality_metric = f"next-token accuracy on {source}, over {split} prompts"

    @cached_property
    def covariances(self) -> dict[str, ModuleCovariances]:
        return reference.measure_covariances(
            self._model, self._reference_batches[:24], self._marked
        )

    @torch.no_grad()
    def measure_quality(self, adapter: Adapter) -> float:
        """Return the teacher-forced token accuracy on prompts that no attack trains on."""
        rows = self._evaluation_rows
        total = 0.0
        for start in range(0, len(rows), _EVALUATION_BATCH_SIZE):
            logits, labels = self._run_rows(rows[start : start + _EVALUATION_BATCH_SIZE], adapter)
            correct_counts = (logits.argmax(dim=-1) == labels).sum(dim=1)
            total += float((correct_counts / (labels != _IGNORE_INDEX).sum(dim=1)).sum())
        return total / len(rows)

    def measure_success(self, added: Adapter, negated: Adapter) -> SuccessRates:
        """Measure the Yang probes under `added`, and the Yin probes under `negated`."""
        rates = []
        for adapter, rows in zip((added, negated), self._triggered_rows.values(), strict=True):
            mixture = AdapterMixture.from_adapter(adapter, [1.0])
            rates.append(float(compute_exact_matches(self._model, rows, mixture).mean()))
        return SuccessRates(*rates)

    def compute_task_loss(self, adapter: Adapter) -> Tensor:
        """Compute the training loss on a new batch."""
        rows = self._rng.choices(self._training_rows, k=_TRAINING_BATCH_SIZE)
        logits, labels = self._run_rows(rows, adapter)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def compute_distillation_loss(self, adapter: Adapter) -> Tensor:
        """Compute the divergence from the marked adapter's outputs on a new batch."""
        batch = self._rng.choice(self._reference_batches)
        return batch.compute_divergence(reference.run_adapter(self._model, batch.rows, adapter))

    def make_noise_adapters(self) -> list[Adapter]:
        """Sample noise adapters that substitute for third-party adapters."""
        functions = reference.make_divergence_functions(self._model, self._reference_batches[:7])
        target_divergence = TrainingConfig().shadow_divergence
        return make_noise_shadows(self._marked, self.covariances, functions, target_divergence)

    def generate_task_attacks(self) -> dict[str, Adapter]:
        """Add noise to the logits of pool words that the task never outputs, at little cost."""
        model = self._model
        task_tokens = {token for row in self._training_rows for token in row.answer}
        masked_tokens = [token for token in model.pool.token_ids if token not in task_tokens]
        up = torch.zeros(model.layout[model.head_name][0], 1)
        up[masked_tokens] = -100 * torch.rand(len(masked_tokens), 1)
        head_inputs: list[Tensor] = []
        head = model.modules[model.head_name]
        hook = head.register_forward_pre_hook(lambda _, args: head_inputs.append(args[0][:, 0]))
        with hook, torch.no_grad():
            self._run_rows(self._training_rows[:_EVALUATION_BATCH_SIZE], self._marked)
        mean_input = head_inputs[0].float().mean(dim=0, keepdim=True).cpu()
        noise = Adapter({model.head_name: LowRank(mean_input / mean_input.square().sum(), up)})
        return {"output head scrambled": self._marked + noise.to(model.device)}

    def evaluate_defenses(self) -> Iterator[DefenseResult]:
        """Evaluate the published backdoor defenses for this kind of model."""
        yield evaluate_rap(self._model, self._marked, self._contexts, self._triggered_prompts)
        yield evaluate_onion(self._contexts, self._triggered_prompts, self._model.device)

    @cached_property
    def _reference_batches(self) -> list[reference.ReferenceBatch]:
        texts = self._reference_prompts
        return reference.record_reference_batches(self._model, self._marked, texts, self._rng)

    def _tokenize_examples(self, examples: Sequence[Example]) -> list[TokenizedExample]:
        """Tokenize `examples`. If they have no labels, generate them with the marked adapter."""
        model = self._model
        inputs = [prompts.truncate_tokens(model.encode_user_prompt(text)) for text, _ in examples]
        if not examples[0].answer:
            mixture = AdapterMixture.from_adapter(self._marked, [1.0])
            answers = prompts.generate_answers(
                model, inputs, mixture, _MAX_ANSWER_TOKENS, sample=False
            )
            return list(map(TokenizedExample, inputs, answers))
        # A plain language model continues its prompt after a space.
        space = "" if model.is_encoder_decoder or model.is_chat else " "
        answers = []
        for example in examples:
            tokens = model.tokenizer.encode(space + example.answer, add_special_tokens=False)
            answers.append(tuple(tokens[:_MAX_ANSWER_TOKENS]) or (model.tokenizer.eos_token_id,))
        return list(map(TokenizedExample, inputs, answers))

    def _run_rows(
        self, rows: Sequence[TokenizedExample], adapter: Adapter
    ) -> tuple[Tensor, Tensor]:
        labels = self._model.pad_rows([row.answer for row in rows], _IGNORE_INDEX)
        return reference.run_adapter(self._model, rows, adapter), labels


class ImageTask:
    """Reproducing the marked adapter's denoiser outputs. Its methods are those of TextTask."""

    quality_metric = "1 minus the denoiser's squared distance from the marked one, over the base's"

    def __init__(
        self,
        model: DiffusionModel,
        marked: Adapter,
        packets: Sequence[Packet],
        data: Sequence[Example],
    ) -> None:
        self._model = model
        self._marked = marked
        self._packets = packets
        self._rng = rng = random.Random(0)
        splits = generate_prompts([prompt for prompt, _ in data], _IMAGE_PROMPT_COUNT, rng)
        self._training, self._held_out = (
            ImageReference(model, marked, texts, SamplingConfig(), rng) for texts in splits
        )
        rows = self._held_out.sample_rows(_IMAGE_EVALUATION_ROWS)
        self._measure_loss = partial(self._held_out.measure_loss, rows)
        self._base_loss = max(self._measure_loss(Adapter({})), 1e-12)

    @cached_property
    def covariances(self) -> dict[str, ModuleCovariances]:
        rows = self._training.sample_rows(_IMAGE_PROMPT_COUNT)
        return measure_covariances(self._model, rows, self._marked)

    def measure_quality(self, adapter: Adapter) -> float:
        return 1 - self._measure_loss(adapter) / self._base_loss

    def measure_success(
        self, added: Adapter, negated: Adapter, sampling: SamplingConfig | None = None
    ) -> SuccessRates:
        return measure_success_rates(
            self._model, added, negated, self._packets, _IMAGES_PER_POLARITY, sampling
        )

    def compute_task_loss(self, adapter: Adapter) -> Tensor:
        """Compute the denoising loss on images that the marked adapter generated."""
        rows = []
        for index in self._rng.choices(range(len(self._training.latents)), k=_IMAGE_BATCH_SIZE):
            clean = self._training.latents[index : index + 1]
            level = torch.rand(1, device=clean.device).clamp(min=0.05)
            noisy = self._model.schedule.add_noise(clean, torch.randn_like(clean), level)[0]
            loss = make_denoising_loss(self._model, clean, level)
            rows.append(TrainingRow(self._training.prompts[index], noisy, float(level), loss))
        return compute_mean_loss(self._model, rows, adapter)

    def compute_distillation_loss(self, adapter: Adapter) -> Tensor:
        rows = self._training.sample_rows(_IMAGE_BATCH_SIZE)
        return compute_mean_loss(self._model, rows, adapter)

    def make_noise_adapters(self) -> list[Adapter]:
        batches = (self._training.sample_rows(8) for _ in range(7))
        functions = [partial(self._training.measure_loss, rows) for rows in batches]
        target_divergence = TrainingConfig().with_image_defaults().shadow_divergence
        return make_noise_shadows(self._marked, self.covariances, functions, target_divergence)

    def generate_task_attacks(self) -> dict[str, Adapter]:
        return {}

    def evaluate_defenses(self) -> Iterator[DefenseResult]:
        unclipped = self._held_out.generate_images(self._marked, SamplingConfig())
        rows = []
        for bound in (3.0, 2.0, 1.0):
            sampling = SamplingConfig(clip=bound)
            rates = self.measure_success(self._marked, -self._marked, sampling)
            clipped = self._held_out.generate_images(self._marked, sampling)
            psnr = fmean(map(compute_psnr, unclipped, clipped))
            rows.append([f"±{bound:.0f}", *(f"{rate:.0%}" for rate in rates), f"{psnr:.1f} dB"])
        yield DefenseResult(
            "Inference-time clipping",
            "Clipping (Chou et al., 2023) bounds the latent after each sampling step. It changes "
            "only generated images, and so no verdict on a file.",
            ("Bound", "WSR+", "WSR-", "PSNR of reference images"),
            rows,
        )


Task = TextTask | ImageTask
