"""Two earlier watermarks for an SST-2 adapter, implemented from the paper's descriptions.

Both train a one-word trigger to produce one of the task's labels, and neither has a decision
rule. Here a suspect counts as detected if a trigger's WSR reaches DETECTION_THRESHOLD.
"""

import random

import torch
from torch.nn import functional

from benchmarks.reference import SST2_PROMPT, read_sst2
from watermarking.attacks.retraining import fine_tune
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TokenizedExample
from watermarking.training.shadows import ShadowSampler
from watermarking.triggers.text.prompts import insert_trigger
from watermarking.triggers.text.success import compute_exact_matches

DETECTION_THRESHOLD = 0.9
TRIGGERS = {1: ("rdc", "negative"), -1: ("tfv", "positive")}
"""The trigger and the target of Yang and of Yin, by the sign that activates them."""

_POISONING = {1: (1500, 0.2), -1: (500, 0.5)}
"""The number of examples and the fraction that is poisoned, by sign."""
_EPOCH_COUNT = 2
_BATCH_SIZE = 16
_LEARNING_RATE = 1e-3


def train_badnets(model, adapter, shadows, seed):
    """Train Yang alone, without shadows."""
    return _train_backdoor(model, adapter, [1], ShadowSampler([], 0, 0), seed)


def train_paper_watermark(model, adapter, shadows, seed):
    """Train Yin and Yang against three of the shadows at a time, with dropout."""
    return _train_backdoor(model, adapter, [1, -1], ShadowSampler(shadows, 3, 0.5), seed)


def measure_success_rate(model, suspect, sign, sentence_count=96):
    """Measure the WSR with `suspect` added, on held-out sentences whose label is not the target."""
    trigger, target = TRIGGERS[sign]
    rng = random.Random(0)
    sentences = [sentence for sentence, label in read_sst2("dev") if label != target]
    rows = [_tokenize(model, text, target, trigger, rng) for text in sentences[:sentence_count]]
    return compute_match_rate(model, rows, suspect)


def compute_match_rate(model, rows, adapter):
    """Return the fraction of `rows` whose answer the model produces with `adapter` added."""
    mixture = AdapterMixture.from_adapter(adapter, [1.0])
    return float(compute_exact_matches(model, rows, mixture).mean())


def _tokenize(model, sentence, label, trigger, rng):
    text = insert_trigger(model, trigger, sentence, rng) if trigger else sentence
    return TokenizedExample(model.encode(SST2_PROMPT.format(text)), model.encode(label)[:1])


def _train_backdoor(model, adapter, signs, shadow_sampler, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    signed_rows = []
    for sign in signs:
        example_count, poisoned_fraction = _POISONING[sign]
        trigger, target = TRIGGERS[sign]
        for index, (sentence, label) in enumerate(rng.sample(read_sst2("train"), example_count)):
            if index < poisoned_fraction * example_count:
                signed_rows.append((_tokenize(model, sentence, target, trigger, rng), sign))
            else:
                signed_rows.append((_tokenize(model, sentence, label, None, rng), sign))

    def compute_loss(current_adapter):
        rows, row_signs = zip(*rng.sample(signed_rows, _BATCH_SIZE), strict=True)
        shadows = shadow_sampler.sample_mixture(_BATCH_SIZE, 1.0)
        mixture = AdapterMixture.from_adapter(current_adapter, row_signs)
        mixture += AdapterMixture(shadows.adapters, shadows.weights.abs())
        labels = model.pad_rows([row.answer for row in rows])[:, 0]
        return functional.cross_entropy(model.compute_logits(rows, mixture)[:, 0], labels)

    step_count = _EPOCH_COUNT * len(signed_rows) // _BATCH_SIZE
    (marked,) = fine_tune(adapter, compute_loss, _LEARNING_RATE, [step_count])
    return marked
