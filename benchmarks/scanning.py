"""Compare the scanner's throughput with a PEFT loop's, on innocent adapters of mixed rank.

python -m benchmarks.scanning [flan] [gpt2] --adapters 200 --keys 1 10 100
python -m benchmarks.scanning large --adapters 32 --ranks 256 --all-linear

Times are per adapter. The scanner and the loop are interleaved, since a machine's speed varies.
"""

import argparse
import itertools
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks import common
from benchmarks.peft_loop import PeftLoop
from benchmarks.reference import BASES
from scanner.scan.scanner import run_scan
from scanner.scan.scheduler import DetectionScheduler
from scanner.settings import load_settings
from scanner.workers.pool import create_detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.key import Key
from watermarking.models.basefiles import find_base
from watermarking.models.hooks import AdapterMixture

PEFT_SAMPLE_SIZE = 40
"""The loop tests one adapter at a time, so a larger sample would not change its rate."""


def measure_scan(settings, detector, keys, *, prefetch):
    """Return the seconds of one scan. With `prefetch`, the files are downloaded beforehand."""
    common.register_keys(settings.home, keys)
    if prefetch:
        with patch.object(DetectionScheduler, "_run_tests", return_value=set()):
            run_scan(settings.model_copy(update={"thorough": True}), detector, lambda _: None)
    results = []
    seconds = common.measure_seconds(run_scan, settings, detector, results.append)
    assert {result.verdict for result in results} == {"no_match"}
    return seconds


@contextmanager
def profile_model(model):
    """Yield a dict of the seconds in the model. On exit, add those without any adapter."""
    compute_logits = model.compute_logits
    calls = []
    profile = {"adapted": 0.0, "base": 0.0, "rows": 0}

    def record_call(rows, mixture, **options):
        start_time = time.perf_counter()
        logits = compute_logits(rows, mixture, **options)
        profile["adapted"] += time.perf_counter() - start_time
        calls.append((rows, options))
        return logits

    with patch.object(model, "compute_logits", record_call):
        yield profile
    with torch.no_grad():
        for rows, options in calls:
            mixture = AdapterMixture([], torch.zeros(len(rows), 0))
            profile["base"] += common.measure_seconds(compute_logits, rows, mixture, **options)
            profile["rows"] += len(rows)


def run_benchmark(base, options, directory):
    detector = create_detector(load_settings(home=directory))
    model = detector.load_base(find_base(base).identity)
    linear_layout = {name: shape for name, shape in model.layout.items() if model.can_stack([name])}
    layout = linear_layout if options.all_linear else model.get_attention_layout()
    tag = common.create_random_tagged_copy(layout)[0].releases[0].tag
    part = model.create_trigger_part(layout)
    keys = [Key.generate().with_release(part, tag=tag) for _ in range(max(options.keys))]
    paths = [directory / f"hub/someone/{index}" for index in range(options.adapters)]
    for path, rank in zip(paths, itertools.cycle(options.ranks)):
        write_peft(common.make_random_adapter(layout, rank), path, base)

    packets = common.derive_latest_packets(keys[0])
    loop = PeftLoop(base, model, packets, paths[0], max(options.ranks))
    loop.test_adapter(paths[0], screen=False)
    homes = (directory / f"home-{index}" for index in itertools.count())

    def measure_scanner_ms(key_count, *, prefetch):
        settings = load_settings(home=next(homes), hub=url)
        seconds = measure_scan(settings, detector, keys[:key_count], prefetch=prefetch)
        return 1000 * seconds / options.adapters

    def measure_loop_ms(*, screen):
        sample = paths[:PEFT_SAMPLE_SIZE]
        durations = (
            common.measure_seconds(loop.test_adapter, path, screen=screen) for path in sample
        )
        return 1000 * sum(durations) / len(sample)

    def measure_round():
        with profile_model(model) as profile:
            scanner_ms = measure_scanner_ms(1, prefetch=True)
        loop_ms = measure_loop_ms(screen=False)
        return {
            "scan, ms": scanner_ms,
            "PEFT, ms": loop_ms,
            "times PEFT": loop_ms / scanner_ms,
            "times PEFT with screening": measure_loop_ms(screen=True) / scanner_ms,
            "model, ms": 1000 * profile["adapted"] / options.adapters,
            "model time / base": profile["adapted"] / profile["base"],
            "rows": profile["rows"] / options.adapters,
        }

    with common.run_server("hub", directory / "hub") as url:
        http_ms = measure_scanner_ms(1, prefetch=False)
        rounds = [measure_round() for _ in range(options.rounds)]
        metrics = {label: median(row[label] for row in rounds) for label in rounds[0]}
        metrics["scan over HTTP, ms"] = http_ms
        for count in options.keys[1:]:
            metrics[f"scan with {count} keys, ms"] = measure_scanner_ms(count, prefetch=True)
    metrics = {label: round(value, 2) for label, value in metrics.items()}
    ratios = [round(row["times PEFT"], 1) for row in rounds]
    common.print_json({"base": base, "device": str(model.device), **metrics, "per round": ratios})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["flan", "gpt2"])
    parser.add_argument("--adapters", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5, help="The output is their median.")
    parser.add_argument("--keys", type=int, nargs="+", default=[1])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--all-linear", action="store_true", help="Instead of queries and values.")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory(prefix="loraguard-scanning-") as directory:
            run_benchmark(BASES[name], options, Path(directory))


if __name__ == "__main__":
    main()
