"""Measure tagging, and screening over HTTP, on a Flux-sized file of random weights.

python -m benchmarks.large_files tagging
python -m benchmarks.large_files screening
python -m benchmarks.large_files misses
"""

import argparse
import multiprocessing
import secrets
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from benchmarks import common
from benchmarks.tag import create_attacks
from scanner.demo.hub.server import create_app
from scanner.http_server import serve_in_thread
from scanner.scan.scanner import run_scan
from scanner.settings import load_settings
from scanner.sources.headers import SCREENING_BYTE_FRACTION
from scanner.workers.pool import create_detector
from watermarking import read_adapter
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.attacks import edits
from watermarking.attacks.edits import merge_adapters, merge_factors
from watermarking.marking.owner import read_owned
from watermarking.marking.tagging import embed_tag
from watermarking.weights.screening import needs_full_test, run_weight_tests, select_sample

WIDTH = 3072
RANK = 28
SAMPLE_COUNT = 10


def make_flux_layout():
    projections = ["to_q", "to_k", "to_v"]
    attention = [*projections, "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
    double_block = {f"attn.{name}": (1, 1) for name in attention}
    for stream in ("", "_context"):
        double_block |= {f"ff{stream}.net.0.proj": (4, 1), f"ff{stream}.net.2": (1, 4)}
        double_block[f"norm1{stream}.linear"] = (6, 1)
    single_block = {f"attn.{name}": (1, 1) for name in projections}
    single_block |= {"proj_mlp": (4, 1), "proj_out": (1, 5), "norm.linear": (3, 1)}
    return {
        f"transformer.{prefix}transformer_blocks.{index}.{name}": (WIDTH * rows, WIDTH * columns)
        for prefix, block_count, modules in (("", 19, double_block), ("single_", 38, single_block))
        for index in range(block_count)
        for name, (rows, columns) in modules.items()
    }


def make_realistic_adapter(layout):
    """Make a random adapter whose singular values decay, as those of trained adapters do."""
    decay = 0.01 * 0.85 ** torch.arange(RANK)
    updates = {
        name: LowRank(torch.randn(RANK, inputs) / 100, torch.randn(outputs, RANK) * decay)
        for name, (outputs, inputs) in layout.items()
    }
    return Adapter(updates)


def write_flux_file(path):
    return common.save_as_kohya(make_realistic_adapter(make_flux_layout()), path, torch.bfloat16)


def measure_job(job_name, path):
    """Return the seconds of a job, and its peak memory beyond the imports per byte of `path`."""
    initial_rss = psutil.Process().memory_info().rss
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        if job_name == "tag":
            embed_tag(read_owned(path), Path(directory, "key"), Path(directory, "out.safetensors"))
        else:
            save_file(load_file(path), Path(directory, "out.safetensors"))
        seconds = time.perf_counter() - start_time
    return round(seconds, 3), round((common.get_peak_rss() - initial_rss) / path.stat().st_size, 2)


def measure_tagging(original_path):
    common.print_json({"megabytes": original_path.stat().st_size // 10**6})
    for job_name in ("load and save", "tag") * 3:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, memory_ratio = pool.apply(measure_job, (job_name, original_path))
        common.print_json({"job": job_name, "seconds": seconds, "memory / size": memory_ratio})


def measure_screening(original_path):
    directory = original_path.parent
    tag = common.create_tagged_copy(original_path)[0].releases[0].tag
    file_size = write_flux_file(directory / "hub/good/one/style.safetensors").stat().st_size
    app = create_app(directory / "hub")
    traffic = Counter()

    @app.middleware("http")
    async def count_traffic(request, call_next):
        response = await call_next(request)
        traffic.update(requests=1, bytes=int(response.headers.get("Content-Length", 0)))
        return response

    with serve_in_thread(app) as url:
        for key_count in (1, 200):
            settings = load_settings(home=directory / f"home-{key_count}", hub=url)
            common.register_keys(settings.home, map(common.generate_tag_key, [tag] * key_count))
            traffic.clear()
            start_time = time.perf_counter()
            verdicts = run_scan(settings, create_detector(settings), lambda _: None).verdict_counts
            row = {"keys": key_count, "seconds": round(time.perf_counter() - start_time, 1)}
            row["fraction read"] = round(traffic["bytes"] / file_size, 4)
            common.print_json({**row, **traffic, **verdicts})


def measure_screening_misses(original_path):
    """Count attacks that screening misses. They are per module, so only the sample is attacked."""
    key, marked_path = common.create_tagged_copy(original_path)
    file = read_adapter(marked_path)
    packets = common.derive_latest_packets(key)
    max_bytes = int(file.path.stat().st_size * SCREENING_BYTE_FRACTION)
    miss_counts = Counter()
    for _ in range(SAMPLE_COUNT):
        modules = select_sample(file, [file.layout], secrets.token_bytes(32), max_bytes)
        sample = file.select_modules(modules)
        others = [make_realistic_adapter(sample.layout) for _ in range(9)]
        smallest_module = sample.select_modules([min(sample.layout, key=sample.layout.get)])
        attacks = create_attacks(sample, others)
        del attacks["padded to full rank"]  # Padding every module would exhaust memory.
        suspects = {name: run_attack() for name, run_attack in attacks.items()}
        suspects["padded to full rank"] = edits.pad_rank(smallest_module)
        suspects["cat of four"] = merge_adapters(sample, others[:3], "addition")
        suspects["svd of four"] = edits.select_directions(suspects["cat of four"], slice(RANK))
        for method in ("linear", "ties", "dare_ties"):
            suspects[f"{method} of four"] = merge_factors([sample, *others[:3]], method)
        for name, suspect in suspects.items():
            miss_counts[name] += 0 if needs_full_test(run_weight_tests(suspect, [packets])) else 1
    common.print_json({"samples": SAMPLE_COUNT, "missed": miss_counts})


def main():
    benchmarks = {
        "tagging": measure_tagging,
        "screening": measure_screening,
        "misses": measure_screening_misses,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    run_benchmark = benchmarks[parser.parse_args().benchmark]
    run_benchmark(write_flux_file(common.create_temporary_directory() / "owner.safetensors"))


if __name__ == "__main__":
    main()
