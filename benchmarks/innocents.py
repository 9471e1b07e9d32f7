"""Test unmarked adapters against new keys, and count small p-values.

python -m benchmarks.innocents --tests 1400 --marked ANOTHER_OWNERS_MARKED_ADAPTER
python -m benchmarks.innocents --tests 9000 --tiny
"""

import argparse
import math
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path

import torch
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from benchmarks.common import create_temporary_directory, derive_latest_packets, print_json
from benchmarks.reference import BASES, prepare_adapters
from scanner.allocator import reuse_freed_memory
from watermarking import read_adapter
from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.keys.key import Key
from watermarking.marking.embed import create_blank_adapter
from watermarking.models.basefiles import find_base
from watermarking.models.loading import load_model
from watermarking.results.verdicts import ReleaseResult, compute_verdict
from watermarking.triggers.text.detection import run_trigger_test

LEVELS = (0.1, 0.01, 0.001, 0.0001)


def make_constant_output_adapter(model):
    """Add a huge rank-1 update to the last layer, so that the prompt barely affects the ranks."""
    name = [name for name in model.layout if name.endswith(".wo")][-1]
    outputs, inputs = model.layout[name]
    return Adapter({name: LowRank(torch.ones(1, inputs), torch.randn(outputs, 1) * 1e12)})


def load_real_suspects(marked_path):
    """Return the model, the owner's unmarked adapter, and the other suspects by name."""
    original_path, other_paths = prepare_adapters("flan")
    suspects = {path.name: read_adapter(path).adapter for path in other_paths}
    suspects["another owner's mark"] = read_adapter(marked_path).adapter
    return load_model(find_base(BASES["flan"])), read_adapter(original_path).adapter, suspects


def create_tiny_suspects():
    """Return the same for a random one-layer T5 with the real tokenizer, which is much faster."""
    config = T5Config(
        d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    directory = create_temporary_directory()
    T5ForConditionalGeneration(config).save_pretrained(directory)
    AutoTokenizer.from_pretrained(BASES["flan"]).save_pretrained(directory)
    model = load_model(find_base(str(directory)))
    adapters = [create_blank_adapter(model) for _ in range(3)]
    for adapter in adapters:
        for update in adapter.updates.values():
            update.up.normal_()
    return model, adapters[0], {"random 1": adapters[1], "random 2": adapters[2]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tests", type=int, default=10_000)
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--marked", type=Path)
    group.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    reuse_freed_memory()
    model, original, suspects = (
        create_tiny_suspects() if options.tiny else load_real_suspects(options.marked)
    )
    suspects |= {
        "unmarked original": original,
        "zero": original * 0,
        "huge": original * 1e4,
        "constant output": make_constant_output_adapter(model),
    }
    trigger_part = model.create_trigger_part(original.layout)
    log10_ps = defaultdict(list)
    verdicts = Counter()
    for suspect in islice(cycle(suspects.values()), options.tests):
        packets = derive_latest_packets(Key.generate().with_release(trigger_part))
        result = run_trigger_test(model, suspect, packets)
        verdicts[compute_verdict([ReleaseResult(release=1, result=result)]).verdict] += 1
        log10_ps["as reported"].append(result.compute_log10_p())
        # The correction for 1,024 trials would hide an invalid bound, so count single trials too.
        for trial in result.trials:
            if trial.scale == 1 and trial.modules == "all":
                log10_ps[f"{trial.operation}, {trial.score}"].append(trial.compute_log10_p())
    print_json({"suspects": list(suspects), "verdicts": verdicts})
    for name, values in log10_ps.items():
        counts = {level: sum(value <= math.log10(level) for value in values) for level in LEVELS}
        print_json({"p": name, "at most": counts, "min log10": round(min(values), 2)})


if __name__ == "__main__":
    main()
