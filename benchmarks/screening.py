"""Count the matches of the full tests that screening and the tag together miss.

python -m benchmarks.screening DIRECTORY --suspects 1000

DIRECTORY contains keys and marked adapters from `python -m benchmarks.marks flan --out DIRECTORY`.
"""

import argparse
import random
from collections import Counter
from pathlib import Path

import torch

from benchmarks.common import derive_latest_packets, print_json
from benchmarks.reference import prepare_adapters, read_adapters
from watermarking import Detector, load_key, read_adapter
from watermarking.attacks import edits
from watermarking.attacks.edits import merge_adapters, merge_factors
from watermarking.results.verdicts import MATCH_LOG10_P
from watermarking.triggers.requests import TriggerTestRequest, select_screening_mode
from watermarking.weights.screening import run_weight_tests

EDITS = {
    "none": lambda adapter, _: adapter,
    "bf16": lambda adapter, _: edits.round_adapter(adapter, torch.bfloat16),
    "remixed": lambda adapter, _: edits.remix_factors(adapter),
    "half the modules": lambda adapter, rng: edits.drop_modules(adapter, 0.5, rng),
    "a quarter of the rank": lambda adapter, _: edits.select_directions(adapter, slice(2)),
    "90% pruned": lambda adapter, _: edits.prune_adapter(adapter, 0.9),
}
ATTACKS = [*EDITS, "svd", "linear", "ties", "dare_ties"]


def apply_attack(attack, marked, others, rng):
    """Apply an edit and then a sum with a random weight, or another PEFT merge of four adapters."""
    operation = rng.choice(["addition", "negation"])
    if attack in EDITS:
        weight = rng.choice([1, 1, 0.5, 0.25, 0.1, 0.02, 2])
        edited = EDITS[attack](marked, rng)
        return merge_adapters(edited, rng.sample(others, rng.choice([0, 3, 9])), operation, weight)
    signed = merge_adapters(marked, [], operation)
    subset = rng.sample(others, 3)
    if attack == "svd":
        return edits.select_directions(merge_adapters(signed, subset, "addition"), slice(8))
    return merge_factors([signed, *subset], attack)


def is_match(result):
    return result.compute_log10_p() <= MATCH_LOG10_P


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--suspects", type=int, default=1000)
    options = parser.parse_args()
    rng = random.Random(0)
    detector = Detector()
    others = read_adapters(prepare_adapters("flan")[1])
    marks = [
        (derive_latest_packets(load_key(path)), read_adapter(path.with_suffix("")).adapter)
        for path in options.directory.glob("*.key")
    ]
    counts = Counter()
    miss_counts = Counter()
    for _ in range(options.suspects):
        packets, marked = rng.choice(marks)
        attack = rng.choice(ATTACKS)
        suspect = apply_attack(attack, marked, others, rng)
        tag_results = run_weight_tests(suspect, [packets]) if packets[0].tag else []
        if any(map(is_match, tag_results)):
            counts["matched by the tag"] += 1
            continue
        request = TriggerTestRequest(suspect, packets, select_screening_mode(tag_results))
        (result,) = detector.run_requests(packets[0].triggers.base, [request])
        if is_match(result):
            counts["matched by the triggers"] += 1
        elif result.screened_count and is_match(detector.test_triggers(suspect, packets)):
            miss_counts[attack] += 1
        else:
            counts["missed by the full tests too"] += 1
    print_json({**counts, "missed": miss_counts.total(), "missed by attack": miss_counts})


if __name__ == "__main__":
    main()
