"""Measure how time and memory grow when one dimension of a workload is multiplied by ten.

    python -m benchmarks.growth [modules] [rank] ...

Every step runs in a new process with its imports preloaded. The metrics are its CPU seconds on
one thread, and the increase of its peak memory.
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks import common
from scanner.cli.main import COMMANDS, create_app
from scanner.settings import load_settings
from scanner.suspects.resolver import compute_fingerprints
from watermarking import load_key, read_adapter
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.marking.job import Job
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.training.config import TrainingConfig
from watermarking.training.prompt_files import read_prompts
from watermarking.triggers.methods import select_trigger_method

PRELOADED_MODULES = [
    "peft",
    "benchmarks.growth",
    "scanner.evidence.export",
    "scanner.evidence.verification.checker",
    "scanner.scan.scanner",
    "scanner.verification",
    "scanner.audit_page",
    "watermarking.marking.workflow",
    *(f"scanner.cli.{entry_point.split(':')[0]}" for entry_point, _ in COMMANDS.values()),
]
EMBED = "embed owner --key key --out hub/thief/copy --weights-only"
VERIFY = "verify hub/thief/copy --key key"
REGISTER = "register key --owner Owner"
REPORT = "report 1 --out evidence"


def make_layout(module_count=48, width=512):
    return {f"layers.{index}.q_proj": (width, width) for index in range(module_count)}


def publish_innocents(count):
    for index in range(count):
        write_peft(common.make_random_adapter(make_layout(), 8), Path(f"hub/someone/{index}"), "")


def publish_marked_copy(layout):
    write_peft(common.make_random_adapter(layout, 8), Path("owner"), "")
    run_step(EMBED)
    return load_key("key")


def create_base_and_marked_copy(layer_count, width):
    base = GPT2LMHeadModel(GPT2Config(n_layer=layer_count, n_embd=width, n_head=4))
    base.save_pretrained("base")
    AutoTokenizer.from_pretrained("gpt2").save_pretrained("base")
    names = (f"transformer.h.{index}.attn.c_attn" for index in range(layer_count))
    publish_marked_copy(dict.fromkeys(names, (3 * width, width)))
    return base


def prepare_full_workflow(layout, rank):
    write_peft(common.make_random_adapter(layout, rank), Path("owner"), "")
    steps = [EMBED, VERIFY, REGISTER, "scan", REPORT, "check evidence/evidence.json"]
    return [*steps, "register --unmarked owner --owner Owner", "backup saved.tar"]


def prepare_releases(scale):
    key = publish_marked_copy(make_layout())
    rng = np.random.default_rng(0)
    for _ in range(10 * scale - 1):
        key = key.with_release(None, tag=common.permute_carriers(key.releases[0].tag, rng))
    save_key(key, Path("key"))
    return [VERIFY, REGISTER, "scan", REPORT, "embed owner --key key --out next --weights-only"]


def prepare_keys(scale):
    tag = publish_marked_copy(make_layout()).releases[0].tag
    publish_innocents(16)
    rng = np.random.default_rng(0)
    keys = (common.generate_tag_key(common.permute_carriers(tag, rng)) for _ in range(30 * scale))
    common.register_keys(load_settings().home, keys, "Another")
    return [REGISTER, "scan", REPORT, "status", "backup saved.tar"]


def prepare_fingerprints(scale):
    publish_innocents(16)
    (fingerprint,) = compute_fingerprints(load_settings(), "hub/someone/0", "Owner", [], None)
    with load_settings().open_registry() as registry:
        for owner in map(str, range(30 * scale)):
            registry.keys.register_key(fingerprint.model_copy(update={"owner": owner}), owner)
    return ["scan"]


def prepare_suspects(scale):
    publish_marked_copy(make_layout())
    run_step(REGISTER)
    publish_innocents(40 * scale)
    return ["verify hub/someone --key key", "scan", "status", "matches"]


def prepare_audit(scale):
    publish_marked_copy(make_layout(16 * scale))
    return ["audit hub/thief/copy --key key --out audit"]


def prepare_training(scale):
    """Scale the layers of the base model that is trained."""
    create_base_and_marked_copy(4 * scale, 64)
    return ["train"]


def prepare_checkpoint(scale):
    """Scale the layers of a base model into which the marked adapter is merged."""
    base = create_base_and_marked_copy(8 * scale, 256)
    PeftModel.from_pretrained(base, "hub/thief/copy").merge_and_unload().save_pretrained("merged")
    return ["verify merged --key key --base base"]


def prepare_prompt_files(scale):
    texts = [f'Prompt {index} asks, "what is the weather?"' for index in range(100_000 * scale)]
    Path("prompts.txt").write_text("\n".join(texts))
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in texts))
    with Path("prompts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(texts)])
    return ["prompts.txt", "prompts.jsonl", "prompts.csv"]


DIMENSIONS = {
    "modules": lambda scale: prepare_full_workflow(make_layout(200 * scale), 16),
    "rank": lambda scale: prepare_full_workflow(make_layout(64, 2048), 24 * scale),
    "releases": prepare_releases,
    "keys": prepare_keys,
    "unmarked": prepare_fingerprints,
    "suspects": prepare_suspects,
    "audited": prepare_audit,
    "trained": prepare_training,
    "layers": prepare_checkpoint,
    "prompts": prepare_prompt_files,
}
"""Each function writes a workload to the current directory, and returns the steps to measure."""


def run_short_training():
    """Call the trainer directly, since `embed` would reject so weak a mark."""
    model = load_model(find_base("base"))
    adapter = read_adapter(Path("owner")).adapter.to(model.device)
    key = Key.generate().with_release(model.create_trigger_part(adapter.layout))
    packets = common.derive_latest_packets(key)
    inputs = Job(TrainingConfig(max_steps=20, reference_prompt_count=64))
    select_trigger_method(model).create_trainer(adapter, packets, inputs).train()


def run_step(step):
    """Run `step`, which is `train`, the name of a prompt file to read, or a command line."""
    if step == "train":
        run_short_training()
    elif Path(step).is_file():
        read_prompts(Path(step))
    else:
        with Path(os.devnull).open("w") as devnull, contextlib.redirect_stdout(devnull):
            exit_code = create_app(step.split())(step.split(), standalone_mode=False)
        assert not exit_code or (exit_code == 1 and step.startswith("verify")), step


def measure_step(step, environment):
    """Return the CPU seconds of `step`, and the megabytes that it adds to the peak memory."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    initial_rss = common.get_peak_rss()
    start_time = time.process_time()
    run_step(step)
    return time.process_time() - start_time, (common.get_peak_rss() - initial_rss) / 1e6


def measure_workload(dimension, scale):
    costs = {}
    with tempfile.TemporaryDirectory(prefix="loraguard-growth-") as home, contextlib.chdir(home):
        Path("hub").mkdir()
        with common.run_server("hub", "hub") as hub_url:
            environment = {"LORAGUARD_HOME": home, "LORAGUARD_HUB": hub_url}
            os.environ.update(environment)
            for step in DIMENSIONS[dimension](scale):
                with multiprocessing.Pool(1) as pool:
                    costs[step] = pool.apply(measure_step, (step, environment))
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimensions", nargs="*", default=DIMENSIONS)
    options = parser.parse_args()
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    forkserver.ensure_running()  # It must start before chdir, to import `benchmarks`.
    for dimension in options.dimensions:
        base_costs, scaled_costs = (measure_workload(dimension, scale) for scale in (1, 10))
        for step in base_costs:
            seconds, megabytes = np.round([base_costs[step], scaled_costs[step]], 2).T.tolist()
            row = {"dimension": dimension, "step": step, "seconds": seconds, "megabytes": megabytes}
            common.print_json(row)


if __name__ == "__main__":
    main()
