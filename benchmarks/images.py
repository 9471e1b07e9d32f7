"""Mark an image adapter with a new key, then measure merges, fidelity, innocents and speed.

    python -m benchmarks.images --out DIRECTORY

uses the demo's small pipeline, and trains it first if it is not cached. For a real checkpoint:

    python -m benchmarks.images --out DIRECTORY --base HUB_ID --adapter LORA --others SIX_LORAS...

diffusers loads the first of --others, so it must be a file that you trust. A second run with the
same directory reuses its key and its marked adapter.
"""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import save_file

from benchmarks import image_metrics
from benchmarks.common import derive_latest_packets
from scanner.allocator import reuse_freed_memory
from scanner.cli.output import log_progress
from scanner.demo.images.pipeline import StageCache, build_small_pipeline
from scanner.demo.images.scenes import generate_captions
from scanner.demo.images.styles import STYLES, WEIGHTS_FILE, train_style_adapter
from watermarking import load_key, read_adapter
from watermarking.keys.key import Key
from watermarking.keys.keyfile import save_key
from watermarking.marking.job import Job
from watermarking.models.basefiles import find_base
from watermarking.models.compatibility import select_compatible_modules
from watermarking.models.diffusion.model import SamplingConfig
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.progress import observe_progress
from watermarking.training.config import TrainingConfig
from watermarking.training.prompt_files import read_prompts
from watermarking.triggers.methods import select_trigger_method

SECTIONS = {
    "merges": image_metrics.measure_merges,
    "fidelity": image_metrics.measure_fidelity,
    "speed": image_metrics.measure_speed,
    "innocents": image_metrics.measure_false_positives,
}
DEFAULT_OTHERS = ["sepia", "framed", "night", "dusk", "faded", "sunset"]


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_option = parser.add_argument
    add_option("--out", type=Path, required=True, help="for the key, the adapter and the images")
    add_option("--base", help="a Hub id or a directory; without it, adapters are demo style names")
    add_option("--adapter", default="pastel", help="the adapter to mark")
    add_option("--others", nargs=6, default=DEFAULT_OTHERS, help="adapters to merge, in order")
    add_option("--shadows", nargs="*", default=[], help="shadow adapters, instead of noise")
    add_option("--prompts", type=Path, help="half are used for training, and half are held out")
    add_option("--no-owner-prompts", action="store_true", help="train on synthetic prompts only")
    add_option("--config", type=json.loads, default={}, help="TrainingConfig fields, as JSON")
    add_option("--image-size", type=int, help="in pixels")
    add_option("--guidance", type=float, help="the guidance scale; by default, the product's")
    add_option("--held-out", type=int, default=256, help="the number of held-out prompts")
    add_option("--tests", type=int, default=2000, help="the number of tests of innocents")
    add_option("--sections", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    add_option("--device", default="auto")
    add_option("--precision", default="float32")
    add_option("--gradient-checkpointing", action="store_true")
    return parser.parse_args()


def write_lora(model, adapter, path):
    tensors = {}
    for name, update in adapter.updates.items():
        kernel_shape = model.modules[name].weight.shape[1:]
        tensors[f"{name}.lora_A.weight"] = update.down.reshape(update.rank, *kernel_shape).clone()
        up = update.up.reshape(*update.up.shape, *[1] * len(kernel_shape[1:]))
        tensors[f"{name}.lora_B.weight"] = up.contiguous().clone()
    save_file(tensors, path)


def mark_adapter(model, original, inputs, output_directory):
    key = Key.generate().with_release(model.create_trigger_part(original.layout))
    packets = derive_latest_packets(key)
    trainer = select_trigger_method(model).create_trainer(original, packets, inputs)
    start_time = time.monotonic()
    write_lora(model, trainer.train(), output_directory / WEIGHTS_FILE)
    save_key(key, output_directory / "owner.key")
    print(f"Marked in {trainer.step_count} steps and {time.monotonic() - start_time:.0f} s")


def split_prompts(options):
    """Return the training prompts and the held-out prompts."""
    if options.prompts:
        prompts = read_prompts(options.prompts)
    elif options.base:
        prompts = image_metrics.generate_prompts(1600, seed=1)
    else:
        prompts = generate_captions(1600, seed=7)
    training_count = len(prompts) // 2
    training_prompts = prompts[:training_count]
    held_out = [prompt for prompt in prompts[training_count:] if prompt not in training_prompts]
    return [] if options.no_owner_prompts else training_prompts, held_out[: options.held_out]


def run_benchmark(options):
    cache = StageCache()
    files = find_base(options.base or str(build_small_pipeline(cache)))
    runtime = Runtime(
        device=options.device,
        precision=options.precision,
        gradient_checkpointing=options.gradient_checkpointing,
    )
    model = load_model(files, runtime)

    def resolve_path(name):
        return train_style_adapter(cache, name) if not options.base and name in STYLES else name

    def read_lora(name):
        return select_compatible_modules(read_adapter(Path(resolve_path(name))), model)[0]

    original = read_lora(options.adapter)
    training_prompts, held_out_prompts = split_prompts(options)
    if not (options.out / "owner.key").exists():
        config = TrainingConfig(image_size=options.image_size, **options.config)
        inputs = Job(config, training_prompts, list(map(read_lora, options.shadows)))
        mark_adapter(model, original, inputs, options.out)

    context = SimpleNamespace(
        model=model,
        baseline_pipeline=load_model(files, runtime).pipeline,  # It shares no network with `model`.
        original=original,
        marked=read_lora(options.out / WEIGHTS_FILE),
        others=list(map(read_lora, options.others)),
        innocent_path=resolve_path(options.others[0]),
        packets=derive_latest_packets(load_key(options.out / "owner.key")),
        prompts=held_out_prompts,
        sampling=SamplingConfig(guidance=options.guidance, image_size=options.image_size),
        test_count=options.tests,
        output_directory=options.out,
    )
    print(f"Base {files.identity.name}, adapter {options.adapter}, {options.precision}")
    for section in options.sections:
        print(f"\n## {section.capitalize()}\n", flush=True)
        SECTIONS[section](context)


def main():
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    reuse_freed_memory()
    with observe_progress(log_progress):
        run_benchmark(options)


if __name__ == "__main__":
    main()
