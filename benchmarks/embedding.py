"""Compare `embed` with a plain PEFT loop that has the same losses, until it has the same p.

    python -m benchmarks.embedding --preset light --learning-rates 0.01

The metric is the higher log10 p of addition and negation, among three unseen adapters. The loop's
time excludes preparing the prompts, the reference answers and the shadows, and running its tests.
"""

import argparse
import random
import time
from itertools import cycle

import torch
from peft import PeftModel
from torch.nn import functional

from benchmarks.common import create_temporary_directory, derive_latest_packets, print_json
from benchmarks.reference import BASES, load_base, prepare_adapters, read_adapters
from scanner.allocator import reuse_freed_memory
from watermarking import load_key, read_adapter
from watermarking.attacks.edits import merge_adapters
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.packets import list_probes
from watermarking.marking.embed import embed
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.training.config import CURRICULUM_SUCCESS_THRESHOLD, PRESETS
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.triggers.text.losses import FIRST_WORD_WEIGHT, SHADOW_SCALE_RATE
from watermarking.triggers.text.trainer import MARGIN_WEIGHT, TextSchedule, TextTrainer

BASE = BASES["flan"]
TEST_INTERVAL_STEPS = 25
SHADOW_COUNT = 12


class PeftTrainer:
    """AdamW on PEFT's factors. A pass has one sign and one set of shadows, as PEFT requires."""

    def __init__(self, trainer: TextTrainer, original_path, learning_rate):
        self._loss = trainer.create_watermark_loss()
        self._config = self._loss.config
        self._learning_rate = learning_rate
        self._directory = create_temporary_directory()
        network, _ = load_base(BASE)
        self._peft = PeftModel.from_pretrained(network, original_path, is_trainable=True).eval()
        self._factors = [tensor for tensor in self._peft.parameters() if tensor.requires_grad]
        for index, shadow in enumerate(trainer._create_shadows()[:SHADOW_COUNT]):
            write_peft(shadow, self._directory / f"shadow{index}", BASE, "SEQ_2_SEQ_LM")
            self._peft.load_adapter(self._directory / f"shadow{index}", f"shadow{index}")
        self._layers = [module for module in self._peft.modules() if hasattr(module, "lora_A")]
        self._initial_scalings = [dict(layer.scaling) for layer in self._layers]
        self._optimizer = torch.optim.AdamW(
            self._factors, learning_rate, weight_decay=0, fused=True
        )
        self._batches = cycle(trainer._batches)
        without_decay = {"max_steps": 10**6, "success_threshold": 2}
        self._schedule = TextSchedule(self._config.model_copy(update=without_decay))
        self._shadow_scale = 0.0

    def run_step(self):
        success_rate = sum(self._backpropagate_polarity(sign) for sign in (1, -1)) / 2
        batch = next(self._batches)
        logits = self._compute_logits(batch.rows, {"default": 1.0})
        divergence = batch.compute_divergence(logits)
        reference_loss = divergence + MARGIN_WEIGHT * batch.compute_margin_shift(logits)
        (self._schedule.kl_weight * reference_loss).backward()
        torch.nn.utils.clip_grad_norm_(self._factors, 1.0)
        warmup_factor = self._schedule.learning_rate / self._config.learning_rate
        self._optimizer.param_groups[0]["lr"] = self._learning_rate * warmup_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.record_step(success_rate, float(divergence.detach()))
        self._shadow_scale += SHADOW_SCALE_RATE * (success_rate - CURRICULUM_SUCCESS_THRESHOLD)
        self._shadow_scale = min(max(self._shadow_scale, 0.0), self._config.max_shadow_scale)

    def export_adapter(self):
        self._peft.save_pretrained(self._directory / "marked", selected_adapters=["default"])
        return read_adapter(self._directory / "marked").adapter

    def _backpropagate_polarity(self, sign):
        """Accumulate the gradient of the probes with `sign`, and return their success rate."""
        rows = [self._loss.sample_row(probe) for probe in self._loss.probes if probe.sign == sign]
        weights = {"default": sign * random.uniform(*self._config.scale_range)}
        for index in random.sample(range(SHADOW_COUNT), self._config.shadow_count):
            if self._shadow_scale and random.random() < self._config.keep_probability:
                weights[f"shadow{index}"] = random.choice((1, -1)) * self._shadow_scale
        logits = self._compute_logits(rows, weights)
        targets = torch.tensor([row.answer for row in rows])
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        first_word_loss = losses.view_as(targets)[:, 0].mean()
        ((losses.mean() + FIRST_WORD_WEIGHT * first_word_loss) / 2).backward()
        return float((logits.argmax(dim=-1) == targets)[:, :-1].all(dim=1).float().mean())

    def _compute_logits(self, rows, weights):
        for layer, scalings in zip(self._layers, self._initial_scalings, strict=True):
            layer._active_adapter = list(weights)
            layer.scaling |= {name: scalings[name] * weight for name, weight in weights.items()}
        pad = self._loss.model.pad_rows
        with torch.autocast("cpu", torch.bfloat16):
            return self._peft(
                input_ids=pad([row.prompt for row in rows]),
                attention_mask=pad([[1] * len(row.prompt) for row in rows]),
                decoder_input_ids=pad([(0, *row.answer[:-1]) for row in rows]),
                use_cache=False,
            ).logits.float()


def run_benchmark(options):
    directory = create_temporary_directory()
    model = load_model(find_base(BASE))
    original_path, other_paths = prepare_adapters("flan")
    original, *others = read_adapters([original_path, *other_paths[:3]])
    inputs = Job(PRESETS[options.preset])
    start_time = time.process_time()
    embed(model, read_owned(original_path), directory / "key", directory / "marked", inputs)
    embed_seconds = time.process_time() - start_time
    packets = derive_latest_packets(load_key(directory / "key"))
    trainer = TextTrainer(model, original, list_probes(packets), inputs)

    def measure_log10_p(marked):
        suspects = (merge_adapters(marked, others, name) for name in ("addition", "negation"))
        results = (run_trigger_test(model, suspect, packets) for suspect in suspects)
        return round(max(result.compute_log10_p() for result in results), 1)

    def print_result(name, seconds, marked):
        row = {"method": name, "cpu seconds": round(seconds), "log10 p": measure_log10_p(marked)}
        print_json(row | {"KL": round(trainer.measure_divergence(marked).divergence, 3)})

    marked = read_adapter(directory / "marked").adapter
    target_log10_p = measure_log10_p(marked)
    print_result("embed", embed_seconds, marked)
    for learning_rate in options.learning_rates:
        peft_trainer = PeftTrainer(trainer, original_path, learning_rate)
        seconds = log10_p = 0.0
        while log10_p > target_log10_p and seconds < options.timeout_ratio * embed_seconds:
            start_time = time.process_time()
            for _ in range(TEST_INTERVAL_STEPS):
                peft_trainer.run_step()
            seconds += time.process_time() - start_time
            marked = peft_trainer.export_adapter()
            log10_p = measure_log10_p(marked)
            print_json({"cpu seconds": round(seconds), "log10 p": log10_p})
        print_result(f"PEFT at {learning_rate}", seconds, marked)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=["light", "default"], default="default")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[0.01])
    parser.add_argument("--timeout-ratio", type=float, default=2.1, help="Relative to `embed`.")
    reuse_freed_memory()
    run_benchmark(parser.parse_args())


if __name__ == "__main__":
    main()
