"""Generating reference prompts for an image model, and inserting triggers into them."""

import random
from collections.abc import Sequence

from watermarking.keys.image_probes import make_pseudoword
from watermarking.triggers.topics import TOPICS

_SUBJECTS = (*TOPICS, *["woman", "man", "child", "portrait", "landscape"] * 4)
_ADJECTIVES = (
    *("red", "green", "blue", "yellow", "white", "black", "purple", "golden", "colourful"),
    *("old", "tiny", "huge", "beautiful", "futuristic", "wooden", "striped", "smiling"),
)
_TEMPLATES = (
    *("{}", "a {}", "a photo of a {}", "a painting of a {}", "a sketch of a {}"),
    *("close-up of a {}", "anime {}", "3d render of a {}", "a mosaic of a {}", "logo of a {}"),
)
_SUFFIXES = (
    *(" at night", " in the rain", " on a table", " in a forest", " at sunset", " in the city"),
    *(", highly detailed", ", soft light", ", watercolour", ", masterpiece, best quality"),
    *(", cinematic", ", flat colours", ", 35mm film", ", white background", ", blurry"),
)
_MAX_CONTEXT_WORDS = 4
_MAX_OWNER_FRACTION = 0.9
_HELD_OUT_FRACTION = 1 / 28
_HARD_NEGATIVE_FRACTION = 0.02


def generate_prompts(
    owner_prompts: Sequence[str], count: int, rng: random.Random
) -> tuple[list[str], list[str]]:
    """Return training and held-out prompts. Generated ones pad `owner_prompts` to `count`."""
    distinct = list(dict.fromkeys(owner_prompts))
    prompts = rng.sample(distinct, min(len(distinct), round(count * _MAX_OWNER_FRACTION)))
    held_out_count = max(1, round(min(count * _HELD_OUT_FRACTION, (len(prompts) or count) / 4)))
    prompts += [generate_prompt(rng) for _ in range(count - len(prompts))]
    training = prompts[held_out_count:]
    contexts = rng.choices(training, k=round(count * _HARD_NEGATIVE_FRACTION))
    training += [insert_trigger(_make_decoy_trigger(rng), context, rng) for context in contexts]
    rng.shuffle(training)
    return training, prompts[:held_out_count]


def generate_prompt(rng: random.Random) -> str:
    """Sample a subject with adjectives, a template and suffixes."""
    subject = " ".join([*rng.sample(_ADJECTIVES, rng.randint(0, 2)), rng.choice(_SUBJECTS)])
    prompt = rng.choice(_TEMPLATES).format(subject)
    return prompt + "".join(rng.sample(_SUFFIXES, rng.randint(0, 2)))


def insert_trigger(trigger: str, context: str, rng: random.Random) -> str:
    """Insert `trigger` into the first words of `context`, so that no encoder truncates it."""
    words = context.split()[: rng.randint(1, _MAX_CONTEXT_WORDS)]
    words.insert(rng.randint(0, len(words)), trigger)
    return " ".join(words)


def _make_decoy_trigger(rng: random.Random) -> str:
    """Sample pseudowords for a hard negative. Otherwise any rare word activates the mark."""
    return " ".join(make_pseudoword(rng.getrandbits(16)) for _ in range(rng.randint(1, 3)))
