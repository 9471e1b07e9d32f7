"""Measure the weight tag on a trained adapter: its cost, its robustness and its false positives.

python -m benchmarks.tag robustness --keys 3
python -m benchmarks.tag innocents --tests 100000
python -m benchmarks.tag similarity
"""

import argparse
import itertools
import math
import random
import secrets
from datetime import UTC, datetime

import numpy as np
import torch
from peft import PeftModel

from benchmarks import reference
from benchmarks.common import create_tagged_copy, print_json, save_as_kohya
from watermarking import Detector, read_adapter
from watermarking.attacks import edits
from watermarking.attacks.edits import merge_adapters
from watermarking.keys.packets import Packet
from watermarking.module_names import find_shared_modules
from watermarking.weights.similarity import compute_fingerprint, run_similarity_tests
from watermarking.weights.tag.scoring import run_tag_tests

BASE = reference.BASES["flan"]
PEFT_MERGES = ("cat", "svd", "linear", "ties", "dare_ties")


def create_attacks(marked, others):
    """Map attack names to functions that return a suspect. `others` are nine unrelated adapters."""
    rank = next(iter(marked.updates.values())).rank

    def insert_nan():
        suspect = marked * 1.5
        next(iter(suspect.updates.values())).up[0, 0] = math.nan
        return suspect

    return {
        "another dialect": lambda: marked,
        "fp16": lambda: edits.round_adapter(marked, torch.float16),
        "bf16": lambda: edits.round_adapter(marked, torch.bfloat16),
        "remixed factors": lambda: edits.remix_factors(marked),
        "negation": lambda: -marked,
        "weight 0.02 among nine": lambda: merge_adapters(marked, others, "addition", 0.02),
        "half the modules": lambda: edits.drop_modules(marked, 0.5, random.Random()),
        "padded to full rank": lambda: edits.pad_rank(marked),
        "one NaN": insert_nan,
        "a quarter of the rank": lambda: edits.select_directions(marked, slice(rank // 4)),
        "90% pruned": lambda: edits.prune_adapter(marked, 0.9),
    }


def save_peft_merges(paths, output_directory):
    """Merge four adapters with `add_weighted_adapter`, at equal weights and density 0.5."""
    model = PeftModel.from_pretrained(reference.load_base(BASE)[0], paths[0], "0")
    for index, path in enumerate(paths[1:], start=1):
        model.load_adapter(path, str(index))
    for method in PEFT_MERGES:
        model.add_weighted_adapter(list("0123"), [0.25] * 4, method, method, density=0.5)
        model.save_pretrained(output_directory, selected_adapters=[method])
    return {f"PEFT {method} of four": output_directory / method for method in PEFT_MERGES}


def measure_robustness(options):
    original_path, other_paths = reference.prepare_adapters("flan")
    if options.owner:
        index = other_paths.index(original_path.with_name(options.owner))
        original_path, other_paths[index] = other_paths[index], original_path
    others = reference.read_adapters(other_paths)
    print_json({"untagged": reference.measure_quality(BASE, original_path)})
    for _ in range(options.keys):
        key, marked_path = create_tagged_copy(original_path)
        print_json({"tagged": reference.measure_quality(BASE, marked_path)})
        attacks = create_attacks(read_adapter(marked_path).adapter, others)
        suspect_paths = {
            name: save_as_kohya(run_attack(), marked_path.with_name(name))
            for name, run_attack in attacks.items()
        }
        merged_paths = [marked_path, *random.sample(other_paths[:8], 3)]
        suspect_paths |= save_peft_merges(merged_paths, marked_path.parent)
        for name, path in suspect_paths.items():
            finding = Detector().examine(read_adapter(path), key)
            row = {"attack": name, "log10_p": round(finding.log10_p)}
            print_json(row | {"verdict": finding.verdict, "operation": finding.operation})


def generate_random_packets(tag):
    return [
        Packet(index, secrets.token_bytes(32), None, carriers)
        for index, carriers in enumerate(tag.packets)
    ]


def measure_false_positives(options):
    """Test innocents. Half of the tests are of the untagged original, which holds the carriers."""
    directory = reference.get_reference_directory() / "adapters/wild"
    gpt2_paths = [directory / f"gpt2-{index}" for index in (1, 2, 3, 4, 5, 7)]
    adapter_sets = [reference.prepare_adapters("flan"), (directory / "gpt2-6", gpt2_paths)]
    log10_ps = []
    trial_log10_ps = []
    z_scores = []
    for original_path, other_paths in adapter_sets:
        unrelated_paths = itertools.cycle(other_paths)
        for round_index in range(math.ceil(options.tests / 1000)):
            tag = create_tagged_copy(original_path)[0].releases[0].tag
            releases = [generate_random_packets(tag) for _ in range(500)]
            suspect = read_adapter(next(unrelated_paths) if round_index % 2 else original_path)
            for result in run_tag_tests(suspect, releases, skip_estimate=True):
                log10_ps.append(result.compute_log10_p())
                trial_log10_ps.append([trial.compute_log10_p() for trial in result.trials])
                z_scores.append([trial.compute_z() for trial in result.trials])
    row = {"tests": len(z_scores), "z deviation": np.std(z_scores, axis=0).tolist()}
    print_json(row | {"largest z": np.max(z_scores)})
    for exponent in range(-1, -7, -1):
        row = {"p": 10**exponent, "expected at most": len(log10_ps) * 10**exponent}
        row["reported"] = sum(log10_p <= exponent for log10_p in log10_ps)
        row["per trial"] = (np.array(trial_log10_ps) <= exponent).sum(axis=0).tolist()
        print_json(row)


def measure_similarity(_):
    """Score pairs of unmarked adapters, including some with the same initial A and task."""
    reference.prepare_adapters("flan")
    for half in (0, 1):
        reference.train_adapter(
            BASE, f"trec-half{half}", reference.read_task_pairs("trec")[half::2]
        )
    paths = [*(reference.get_reference_directory() / "adapters").glob("[wt]*/*/")]
    paths += reference.CACHE_DIRECTORY.glob("*/*-0/")
    adapters = {f"{path.parent.name}/{path.name}": read_adapter(path) for path in paths}
    scores = []
    for name, adapter in adapters.items():
        if name == "wild/flan-t5-small-1":  # All of its B matrices are zero.
            continue
        fingerprint = compute_fingerprint(
            adapter, [], name=name, owner="", sha256="0" * 64, published=datetime.now(UTC)
        )
        for other_name, suspect in adapters.items():
            if other_name > name and find_shared_modules(fingerprint.modules, suspect.layout):
                (result,) = run_similarity_tests(suspect, [fingerprint])
                scores.append((abs(result.similarity), name, other_name))
    print_json({"pairs": len(scores), "highest": sorted(scores)[-5:]})


def main():
    benchmarks = {
        "robustness": measure_robustness,
        "innocents": measure_false_positives,
        "similarity": measure_similarity,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--keys", type=int, default=1)
    parser.add_argument("--tests", type=int, default=100_000)
    parser.add_argument("--owner", help="The trained adapter to tag, instead of sst2.")
    options = parser.parse_args()
    benchmarks[options.benchmark](options)


if __name__ == "__main__":
    main()
