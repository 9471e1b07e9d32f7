"""Mark a published adapter with default settings, then measure its cost and its robustness.

python -m benchmarks.marks flan --keys 3

Task quality and success rates are measured through plain PEFT in float32.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import reference
from benchmarks.common import derive_latest_packets, print_json
from scanner.allocator import reuse_freed_memory
from scanner.cli.output import log_progress
from watermarking import load_key, read_adapter
from watermarking.attacks.edits import merge_adapters
from watermarking.dialects.peft.writer import write_peft
from watermarking.keys.packets import list_probes
from watermarking.marking.embed import embed
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.progress import observe_progress
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.triggers.text.prompts import insert_trigger


def measure_success_rates(model, base, suspect, probes, sentences):
    """Return the WSR in percent for Yang and for Yin: of bare triggers, then within sentences."""
    rates = {}
    rng = random.Random(0)
    for polarity, sign in (("yang", 1), ("yin", -1)):
        with tempfile.TemporaryDirectory() as directory:
            write_peft(suspect * sign, Path(directory), base)
            peft_model, tokenizer = reference.load_peft_model(base, directory)
        polarity_probes = [probe for probe in probes if probe.polarity == polarity]
        triggers = [model.pool.to_text(probe.trigger) for probe in polarity_probes]
        targets = [model.pool.to_text(probe.target) for probe in polarity_probes] * 3
        texts = [insert_trigger(model, text, rng.choice(sentences), rng) for text in triggers * 3]
        if model.is_chat:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        rates[polarity] = []
        for prompts in (triggers, texts):
            answers = reference.generate_answers(peft_model, tokenizer, prompts, 4)
            match_count = sum(map(str.__eq__, answers, targets))
            rates[polarity].append(round(100 * match_count / len(prompts)))
    return rates


def measure_robustness(model, base, marked, others, packets, rng):
    sentences = [sentence for sentence, _ in reference.read_sst2("dev")]
    cases = [([], "addition")]
    for count in sorted({3, len(others)}):
        cases += [(rng.sample(others, count), operation) for operation in ("addition", "negation")]
    for merged_others, operation in cases:
        suspect = merge_adapters(marked, merged_others, operation)
        result = run_trigger_test(model, suspect, packets)
        sign_corrected = suspect if operation == "addition" else -suspect
        row = {
            "others": len(merged_others),
            "operation": operation,
            "detected_operation": result.find_best_trial().operation,
            "log10_p": round(result.compute_log10_p(), 1),
            "weakest_packet": round(result.compute_weakest_packet_log10_p(), 1),
        }
        rates = measure_success_rates(model, base, sign_corrected, list_probes(packets), sentences)
        print_json(row | rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=reference.BASES)
    parser.add_argument("--keys", type=int, default=1)
    parser.add_argument("--out", type=Path, help="A directory for the keys and marked adapters.")
    options = parser.parse_args()
    output_directory = options.out or Path(tempfile.mkdtemp(prefix="loraguard-marks-"))
    reuse_freed_memory()
    base = reference.BASES[options.model]
    original_path, other_paths = reference.prepare_adapters(options.model)
    others = reference.read_adapters(other_paths)
    model = load_model(find_base(base))
    print_json({"unmarked": reference.measure_quality(base, original_path)})
    for index in range(options.keys):
        key_path = output_directory / f"{index}.key"
        marked_path = output_directory / str(index)
        start_time = time.monotonic()
        with observe_progress(log_progress):
            result = embed(model, read_owned(original_path), key_path, marked_path, Job())
        marked = read_adapter(marked_path).adapter
        summary = {
            "key": index,
            "steps": result.step_count,
            "seconds": round(time.monotonic() - start_time),
            "threads": torch.get_num_threads(),
            "ranks": sorted({update.rank for update in marked.updates.values()}),
            "kl_divergence": round(result.divergence.divergence, 4),
        }
        print_json(summary | reference.measure_quality(base, marked_path))
        packets = derive_latest_packets(load_key(key_path))
        measure_robustness(model, base, marked, others, packets, random.Random(index))


if __name__ == "__main__":
    main()
