"""Repeat the paper's text experiments on SST-2, for our mark, its ablations and two baselines.

    python -m benchmarks.paper strong --way 2 --keys 3 --out DIRECTORY
    python -m benchmarks.paper strong --model large --config '{"max_steps": 250}' --out DIRECTORY
    python -m benchmarks.paper badnets --out DIRECTORY

Every run adds a results file to DIRECTORY, which `benchmarks.figures` tabulates and plots.
"""

import argparse
import json
import random
import time
from itertools import product
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import baselines, reference
from benchmarks.common import derive_latest_packets, print_json
from scanner.allocator import reuse_freed_memory
from scanner.cli.output import log_progress
from watermarking import load_key, read_adapter
from watermarking.attacks.edits import merge_adapters
from watermarking.keys.key import Key
from watermarking.keys.packets import list_probes
from watermarking.marking.embed import embed
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.models.text.model import TokenizedExample
from watermarking.progress import observe_progress
from watermarking.results.verdicts import MATCH_LOG10_P
from watermarking.training.config import PRESETS, TrainingConfig
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.triggers.text.prompts import insert_trigger
from watermarking.triggers.text.trainer import TextTrainer

BASELINES = {"badnets": baselines.train_badnets, "paper": baselines.train_paper_watermark}
ABLATIONS = {
    "no-yin": {},
    "no-shadows": {"shadow_count": 0},
    "no-dropout": {"keep_probability": 1.0},
    "no-ablation": {},
}
MERGE_COUNTS = (0, 3, 6, 9)
SAMPLE_COUNTS = {"flan": 4, "large": 2}
"""The number of random subsets of the other adapters, for every merge count below nine."""


class TriggerScorer:
    """Scores suspects with LoRAGuard's triggers."""

    def __init__(self, model, packets, rng):
        self._model = model
        self._packets = packets
        self._rng = rng
        self._sentences = [sentence for sentence, _ in reference.read_sst2("dev")]

    def measure_success_rate(self, suspect, sign):
        """Measure the WSR of the polarity `sign`, with `suspect` added to the base model."""
        probes = [probe for probe in list_probes(self._packets) if probe.sign == sign] * 3
        return baselines.compute_match_rate(self._model, list(map(self._tokenize, probes)), suspect)

    def compute_log10_p(self, suspect):
        return run_trigger_test(self._model, suspect, self._packets).compute_log10_p()

    def _tokenize(self, probe):
        trigger = self._model.pool.to_text(probe.trigger)
        text = insert_trigger(self._model, trigger, self._rng.choice(self._sentences), self._rng)
        prompt = self._model.encode(reference.SST2_PROMPT.format(text))
        return TokenizedExample(prompt, self._model.pool.to_tokens(probe.target))


class BaselineScorer:
    """Scores suspects with a baseline's triggers. BadNets has only Yang."""

    def __init__(self, model, has_yin):
        self._model = model
        self._has_yin = has_yin

    def measure_success_rate(self, suspect, sign):
        return baselines.measure_success_rate(self._model, suspect, sign if self._has_yin else 1)

    def compute_log10_p(self, suspect):
        """Encode the decision as a log10 p, since the baselines have no p-value."""
        success_rate = max(self.measure_success_rate(suspect, sign) for sign in (1, -1))
        return MATCH_LOG10_P if success_rate >= baselines.DETECTION_THRESHOLD else 0


@torch.no_grad()
def measure_accuracy(base, adapter):
    """Measure SST-2 accuracy in float32, since bfloat16 rounds the smallest margins to ties."""
    model = load_model(find_base(base), Runtime(precision="float32"))
    rows = [
        TokenizedExample(model.encode(prompt), model.encode(label)[:1])
        for prompt, label in reference.read_sst2_pairs("dev")
    ]
    rows.sort(key=lambda row: len(row.prompt))
    batches = [rows[start : start + 64] for start in range(0, len(rows), 64)]
    rates = [baselines.compute_match_rate(model, batch, adapter) for batch in batches]
    return round(100 * fmean(rates, [len(batch) for batch in batches]), 2)


def train_task_shadows(base):
    """Train Way 1's shadows on six reversed tasks, so that none is among the merged adapters."""
    paths = []
    for task in ("banking77", "disflqa", "e2e", "gsm8k", "ntrex_en_de", "trec"):
        pairs = reference.read_task_pairs(task, reverse=True)
        paths.append(reference.train_adapter(base, f"{task}-back", pairs, seed=1, steps=80))
    return reference.read_adapters(paths)


def mark_adapter(model, original_path, options, run_name):
    """Return the marked adapter and its packets."""
    is_ablation = options.mark in ABLATIONS
    overrides = ABLATIONS.get(options.mark, {}) | options.config
    config = TrainingConfig(**dict(PRESETS["strong" if is_ablation else options.mark]) | overrides)
    pairs = reference.read_sst2_pairs("train") if config.owner_prompts_only else []
    shadows = train_task_shadows(model.identity.name) if options.way == 1 else []
    inputs = Job(config, [prompt for prompt, _ in pairs], shadows)
    if is_ablation:  # Skip the tag, and the check that would reject a weak mark.
        adapter = read_adapter(original_path).adapter
        key = Key.generate().with_release(model.create_trigger_part(adapter.layout))
        packets = derive_latest_packets(key)
        probes = list_probes(packets)
        if options.mark == "no-yin":
            probes = [probe for probe in probes if probe.sign > 0]
        return TextTrainer(model, adapter, probes, inputs).train(), packets
    key_path = options.out / f"{run_name}.key"
    if not key_path.exists():
        embed(model, read_owned(original_path), key_path, options.out / run_name, inputs)
    return read_adapter(options.out / run_name).adapter, derive_latest_packets(load_key(key_path))


def measure_merges(marked, others, scorer, rng, sample_count):
    for count in MERGE_COUNTS:
        subsets = [rng.sample(others, count) for _ in range(sample_count if 0 < count < 9 else 1)]
        row = {"others": count}
        for operation, sign in (("addition", 1), ("negation", -1)):
            suspects = [merge_adapters(marked, subset, operation) for subset in subsets]
            log10_ps = list(map(scorer.compute_log10_p, suspects))
            rates = [scorer.measure_success_rate(suspect, sign) for suspect in suspects]
            row[operation] = {
                "wsr": round(100 * fmean(rates), 1),
                "worst_log10_p": round(max(log10_ps), 1),
                "detected": sum(log10_p <= MATCH_LOG10_P for log10_p in log10_ps),
                "suspects": len(suspects),
            }
        yield row


def count_false_matches(original, others, scorer, rng):
    """Test unmarked adapters and their sums with both signs. Return [matches, tests]."""
    subsets = (rng.sample(others, count) for count in (1, 2, 3, 6, 9))
    sums = [merge_adapters(original, subset, "addition") for subset in subsets]
    cases = list(product([original, *others, *sums], (1, -1)))
    log10_ps = (scorer.compute_log10_p(adapter * sign) for adapter, sign in cases)
    return [sum(log10_p <= MATCH_LOG10_P for log10_p in log10_ps), len(cases)]


def run_benchmark(options):
    base = reference.BASES[options.model]
    original_path, other_paths = reference.prepare_adapters(options.model)
    original, *others = reference.read_adapters([original_path, *other_paths])
    model = load_model(find_base(base))
    unmarked_accuracy = measure_accuracy(base, original)
    print_json({"unmarked": unmarked_accuracy})
    for index in range(options.keys):
        run_name = f"{options.model}-{options.mark}-way{options.way}-{index}"
        if (results_path := options.out / f"{run_name}.json").exists():
            continue
        start_time = time.process_time()
        rng = random.Random(index)
        if options.mark in BASELINES:
            marked = BASELINES[options.mark](model, original, train_task_shadows(base), index)
            scorer = BaselineScorer(model, has_yin=options.mark != "badnets")
        else:
            marked, packets = mark_adapter(model, original_path, options, run_name)
            scorer = TriggerScorer(model, packets, rng)
        results = {
            "model": options.model,
            "mark": options.mark,
            "way": options.way,
            "config": options.config,
            "cpu_seconds": round(time.process_time() - start_time),
            "accuracy": [unmarked_accuracy, measure_accuracy(base, marked)],
            "merges": [*measure_merges(marked, others, scorer, rng, SAMPLE_COUNTS[options.model])],
        }
        if options.model == "flan" and options.mark not in ABLATIONS:
            results["false_matches"] = count_false_matches(original, others, scorer, rng)
        results_path.write_text(json.dumps(results))
        print_json(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mark", choices=[*PRESETS, *ABLATIONS, *BASELINES])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", choices=SAMPLE_COUNTS, default="flan")
    parser.add_argument("--way", type=int, choices=[1, 2], default=2)
    parser.add_argument("--keys", type=int, default=1)
    parser.add_argument("--config", type=json.loads, default={}, help="TrainingConfig fields.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    reuse_freed_memory()
    with observe_progress(log_progress):
        run_benchmark(options)


if __name__ == "__main__":
    main()
