"""Measure the tag test with many keys for one base model, in the library and in a scan.

python -m benchmarks.many_keys --keys 1 100 1000
"""

import argparse

import numpy as np

from benchmarks import common
from benchmarks.scanning import measure_scan
from scanner.settings import load_settings
from scanner.workers.pool import create_detector
from watermarking.dialects.peft.writer import write_peft
from watermarking.weights.tag.scoring import run_tag_tests

LAYOUT = {f"block.{index}.{name}": (384, 512) for index in range(24) for name in "qv"}
"""The number and the shape of the query and value modules of flan-t5-small."""


def run_benchmark(key_counts, adapter_count):
    directory = common.create_temporary_directory()
    tag = common.create_random_tagged_copy(LAYOUT)[0].releases[0].tag
    rng = np.random.default_rng(0)
    tags = (common.permute_carriers(tag, rng) for _ in range(max(key_counts)))
    keys = list(map(common.generate_tag_key, tags))
    suspects = [common.make_random_adapter(LAYOUT, 16) for _ in range(adapter_count)]
    for index, suspect in enumerate(suspects):
        write_peft(suspect, directory / f"hub/someone/{index}", "")
    with common.run_server("hub", directory / "hub") as url:
        for key_count in key_counts:
            releases = list(map(common.derive_latest_packets, keys[:key_count]))
            durations = [
                common.measure_seconds(run_tag_tests, suspect, releases) for suspect in suspects
            ]
            settings = load_settings(home=directory / f"home-{key_count}", hub=url)
            detector = create_detector(settings)
            scan_seconds = measure_scan(settings, detector, keys[:key_count], prefetch=False)
            row = {
                "keys": key_count,
                "library, first ms": round(1000 * durations[0], 1),
                "library, ms per adapter": round(1000 * np.mean(durations[1:]), 1),
                "scan over HTTP, ms per adapter": round(1000 * scan_seconds / adapter_count, 1),
            }
            common.print_json(row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, nargs="+", default=[1, 100, 1000])
    parser.add_argument("--adapters", type=int, default=32)
    options = parser.parse_args()
    run_benchmark(options.keys, options.adapters)


if __name__ == "__main__":
    main()
