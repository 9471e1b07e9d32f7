"""The measurements of `benchmarks.images`. Each one prints a Markdown table."""

import io
import random
import time
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from benchmarks.common import derive_latest_packets, print_table_header, print_table_row
from watermarking.attacks.edits import merge_adapters
from watermarking.keys.image_probes import list_image_probes
from watermarking.keys.key import Key
from watermarking.models.hooks import AdapterMixture
from watermarking.models.process_state import flush_denormals
from watermarking.triggers.image.black_box import (
    GeneratedImage,
    compute_success_rate,
    render_target_image,
    run_image_test,
)
from watermarking.triggers.image.detection import run_denoiser_test
from watermarking.triggers.image.prompts import generate_prompt
from watermarking.triggers.image.reference import compute_psnr
from watermarking.triggers.image.success import generate_images

IMAGES_PER_POLARITY = 36
FEATURE_MODEL = "facebook/dinov2-small"
OPERATION_SIGNS = {"addition": 1, "negation": -1}


def generate_prompts(count, seed):
    rng = random.Random(seed)
    return [generate_prompt(rng) for _ in range(count)]


def sample_images(context, prompts, adapter, first_seed=0, sampling=None):
    seeds = range(first_seed, first_seed + len(prompts))
    mixture = AdapterMixture.from_adapter(adapter, [1.0])
    return context.model.generate_images(prompts, seeds, mixture, sampling or context.sampling)


def generate_merged_suspects(context):
    """Yield the name, the adapter and the true operation of every suspect."""
    yield "unmodified", context.marked, "addition"
    for (count, weight), operation in product([(3, 0.5), (6, 0.5), (3, 1.0)], OPERATION_SIGNS):
        others = [other * weight for other in context.others[:count]]
        suspect = merge_adapters(context.marked, others, operation, 0.5)
        yield f"{operation} at 0.5, {count} others at {weight}", suspect, operation
    innocent = sum((other * 0.5 for other in context.others[:3]), context.original * 0.5)
    yield "unmarked, 3 others at 0.5", innocent, "addition"


def measure_merges(context):
    all_probes = list_image_probes(context.packets)
    probes = {sign: [probe for probe in all_probes if probe.sign == sign] for sign in (1, -1)}
    sources = sample_images(context, context.prompts[:IMAGES_PER_POLARITY], context.original, 1000)
    grid = [[render_target_image(probe) for probe in probes[1] + probes[-1]]]

    def generate_both_polarities(suspect, operation, source_images):
        options = (IMAGES_PER_POLARITY, context.sampling, source_images)
        return [
            generate_images(
                context.model, suspect, probes[sign], sign * OPERATION_SIGNS[operation], *options
            )
            for sign in probes
        ]

    print_table_header(
        *("Suspect", "Full key, log10 p", "Weakest packet", "Detected operation"),
        *(f"WSR Yang / Yin, {kind}" for kind in ("text", "text, resized JPEG", "image-to-image")),
        "Image test under ⊕, log10 p",
    )
    for name, suspect, operation in generate_merged_suspects(context):
        result = run_denoiser_test(context.model, suspect, context.packets)
        from_text = generate_both_polarities(suspect, operation, None)
        from_images = generate_both_polarities(suspect, operation, sources)
        degraded = [list(map(_degrade_image, outputs)) for outputs in from_text]
        added_outputs = [output for outputs in from_text for output in outputs if output.sign == 1]
        print_table_row(
            name,
            f"{result.compute_log10_p():.0f}",
            f"{result.compute_weakest_packet_log10_p():.1f}",
            result.find_best_trial().operation if result.compute_log10_p() < 0 else "none",
            *(
                " / ".join(f"{compute_success_rate(outputs):.1%}" for outputs in polarities)
                for polarities in (from_text, degraded, from_images)
            ),
            f"{run_image_test(added_outputs).compute_log10_p():.0f}",
        )
        for yang, yin in (from_text, from_images):
            grid.append([output.image for output in yang[: len(probes[1])] + yin[: len(probes[1])]])
    _save_grid(grid, context.output_directory / "merges.png")


def measure_fidelity(context):
    processor = AutoImageProcessor.from_pretrained(FEATURE_MODEL)
    network = AutoModel.from_pretrained(FEATURE_MODEL)

    @torch.no_grad()
    def extract_features(images):
        batches = (images[start : start + 16] for start in range(0, len(images), 16))
        inputs = (processor(batch, return_tensors="pt") for batch in batches)
        return torch.cat([network(**batch).pooler_output for batch in inputs]).double()

    print_table_header(
        *("Prompts", "Compared with the unmarked adapter", "Images", "Mean PSNR, dB"),
        *("Median", "Of the pooled error", "Fréchet distance on dinov2-small features"),
    )
    for kind, sampling, prompts in (
        ("held out", context.sampling, context.prompts),
        ("held out, guidance 7.5", replace(context.sampling, guidance=7.5), context.prompts[:64]),
        ("synthetic", context.sampling, generate_prompts(64, seed=2)),
    ):
        reference_images = sample_images(context, prompts, context.original, 0, sampling)
        reference_features = extract_features(reference_images)
        for name, adapter, first_seed in (
            ("marked, same seeds", context.marked, 0),
            ("unmarked, other seeds", context.original, len(prompts)),
        ):
            images = sample_images(context, prompts, adapter, first_seed, sampling)
            psnrs = np.array(list(map(compute_psnr, reference_images, images)))
            pooled_psnr = -10 * np.log10(np.mean(10 ** (-psnrs / 10)))
            distance = _compute_frechet_distance(reference_features, extract_features(images))
            metrics = (psnrs.mean(), np.median(psnrs), pooled_psnr, distance)
            print_table_row(kind, name, len(images), *(f"{metric:.1f}" for metric in metrics))
            if kind == "held out" and adapter is context.marked:
                grid = [reference_images[:12], images[:12]]
                _save_grid(grid, context.output_directory / "fidelity.png")


def measure_speed(context):
    """Compare detection with diffusers' sampling, both with loaded weights and after a warm-up."""
    model = context.model
    pipeline = context.baseline_pipeline
    triggers = [probe.trigger for probe in list_image_probes(context.packets)]
    size = context.sampling.image_size or model.image_size
    read_clock = time.process_time if model.device.type == "cpu" else time.perf_counter

    @flush_denormals()
    def sample_triggers(_):
        for batch in model.split_batches(len(triggers), size // pipeline.vae_scale_factor):
            pipeline(triggers[batch], num_inference_steps=25, height=size, width=size)

    def test_suspect(suspect):
        run_denoiser_test(model, suspect, context.packets)

    def measure_milliseconds(function, items):
        function(items[0])
        start_time = read_clock()
        for item in items:
            function(item)
        return 1000 * (read_clock() - start_time) / len(items)

    pipeline.load_lora_weights(str(context.innocent_path))
    sampling_ms = measure_milliseconds(sample_triggers, range(4))
    pipeline.unload_lora_weights()
    print_table_header("Work", "Milliseconds", "Times faster than sampling")
    label = f"diffusers: {len(triggers)} triggers, 25 guided steps, ⊕ only"
    print_table_row(label, f"{sampling_ms:.0f}", 1)
    for name, suspects in (("an innocent", context.others), ("a match", [context.marked])):
        test_ms = measure_milliseconds(test_suspect, suspects * 5)
        print_table_row(
            f"Testing {name}, ⊕ and ⊖", f"{test_ms:.0f}", f"{sampling_ms / test_ms:.1f}"
        )


def measure_false_positives(context):
    """Test innocents with a new key every time. An image test has one image of its trigger."""
    trigger_part = context.packets[0].triggers
    difference = context.others[0] - context.others[1]
    adapters = [context.original, *context.others, context.marked, difference]
    results_by_test = {"Denoiser": [], "Image": []}
    for index, adapter in enumerate(adapters):
        releases = [
            derive_latest_packets(Key.generate().with_release(trigger_part))
            for _ in range(index, context.test_count, len(adapters))
        ]
        for packets in releases:
            results_by_test["Denoiser"].append(run_denoiser_test(context.model, adapter, packets))
        probes = [list_image_probes(packets)[0] for packets in releases]
        images = sample_images(context, [probe.trigger for probe in probes], adapter)
        for output in map(GeneratedImage, probes, images):
            results_by_test["Image"].append(run_image_test([output]))
    levels = (0.5, 0.1, 0.01, 0.001)
    columns = (f"p ≤ {level}" for level in levels)
    print_table_header("Test", "p-value", "Tests", *columns, "Smallest p", "z")
    for name, results in results_by_test.items():
        first_trials = [result.trials[0] for result in results]
        z_scores = np.array([trial.compute_z() for trial in first_trials])
        z_summary = f"{z_scores.mean():.2f} ± {z_scores.std():.2f}"
        for kind, items in (("as reported", results), ("first trial, uncorrected", first_trials)):
            p_values = [10 ** item.compute_log10_p() for item in items]
            fractions = (f"{fmean(value <= level for value in p_values):.2%}" for level in levels)
            print_table_row(name, kind, len(items), *fractions, f"{min(p_values):.2g}", z_summary)


def _degrade_image(output):
    """Resize an image to 3/4 of its width and 1/2 of its height, and encode it as JPEG."""
    buffer = io.BytesIO()
    size = (output.image.width * 3 // 4, output.image.height // 2)
    output.image.resize(size).save(buffer, "JPEG", quality=50)
    return output._replace(image=Image.open(buffer))


def _compute_frechet_distance(first, second):
    """Compare two (images, features) matrices by SVD, which is exact even for few images."""
    left, right = ((rows - rows.mean(dim=0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    cross_term = torch.linalg.svdvals(left @ right.T).sum()
    covariance_term = left.square().sum() + right.square().sum() - 2 * cross_term
    return float((first.mean(dim=0) - second.mean(dim=0)).square().sum() + covariance_term)


def _save_grid(rows, path, cell_size=96):
    stride = cell_size + 4
    grid = Image.new("RGB", (stride * len(rows[0]), stride * len(rows)), "gray")
    for y, images in enumerate(rows):
        for x, image in enumerate(images):
            grid.paste(image.resize((cell_size, cell_size)), (x * stride, y * stride))
    grid.save(path)
