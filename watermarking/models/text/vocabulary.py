"""The protocol's rule for the words that triggers and targets are drawn from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from watermarking.errors import BaseModelError
from watermarking.keys.derivation import compute_digest
from watermarking.keys.parts import TriggerPart
from watermarking.keys.protocol import POOL_SIZE
from watermarking.models.basefiles import find_pinned_base

# A whole word: SentencePiece, byte-level and plain vocabularies encode the space differently.
_WORD_TOKEN = re.compile(r"[▁Ġ ]([a-z]{4,12})")
# Probes are displayed to moderators.
_OFFENSIVE = re.compile(
    r"fuck|shit|cunt|bitch|whore|slut|nigg|fagg|retard|porn|sex|nazi|masturb|molest|incest|pedoph"
    r"|^(?:rap(?:e[ds]?|ing|ists?)|dick|cocks?|pussy|penis|vagina|anal|tits|boobs|asshole)$"
)


@dataclass(frozen=True)
class WordPool:
    """Words that are single tokens, also when they are joined into text."""

    words: tuple[str, ...]
    token_ids: tuple[int, ...]

    @cached_property
    def digest(self) -> str:
        return compute_digest("pool", list(zip(self.words, self.token_ids, strict=True)))

    def to_text(self, indices: Iterable[int]) -> str:
        return " ".join(self.words[index] for index in indices)

    def to_tokens(self, indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.token_ids[index] for index in indices)


def load_tokenizer(directory: Path) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


def load_pinned_vocabulary(
    part: TriggerPart, api: HfApi, location: str | None
) -> tuple[WordPool, PreTrainedTokenizerBase]:
    """Load the word pool and the tokenizer of a key's base, without fetching weights."""
    files = find_pinned_base(part.base, api, location, with_weights=False)
    with files.isolate_files() as directory:
        tokenizer = load_tokenizer(directory)
    pool = build_word_pool(tokenizer)
    if pool.digest != part.pool:
        raise BaseModelError(f"the word pool of {part.base.name} is not the key's")
    return pool, tokenizer


def build_word_pool(tokenizer: PreTrainedTokenizerBase) -> WordPool:
    """Select the last 4,096 of the first 8,192 eligible words, in token id order.

    Low ids are frequent words, which would often occur in natural text. The highest ids are so
    rare that the model has barely learned them.
    """
    candidates = sorted(
        (token_id, match[1])
        for token, token_id in tokenizer.get_vocab().items()
        if (match := _WORD_TOKEN.fullmatch(token)) and not _OFFENSIVE.search(match[1])
    )
    eligible: list[tuple[int, str]] = []
    prefix_ids = tokenizer.encode("the", add_special_tokens=False)
    for start in range(0, len(candidates), 2 * POOL_SIZE):
        chunk = candidates[start : start + 2 * POOL_SIZE]
        encoded = tokenizer([f"the {word}" for _, word in chunk], add_special_tokens=False)
        pairs = zip(chunk, encoded["input_ids"], strict=True)
        eligible += [entry for entry, ids in pairs if ids == [*prefix_ids, entry[0]]]
        if len(eligible) >= 2 * POOL_SIZE:
            break
    if len(eligible) < POOL_SIZE:
        raise BaseModelError(
            f"the base's tokenizer has {len(eligible):,} whole words, and a key needs {POOL_SIZE:,}"
        )
    token_ids, words = zip(*eligible[: 2 * POOL_SIZE][-POOL_SIZE:], strict=True)
    return WordPool(words, token_ids)


def render_chat_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None = None
) -> str:
    """Render one user turn with thinking disabled and a fixed date. Raises TemplateError."""
    messages = [{"role": "system", "content": system}] if system else []
    text = tokenizer.apply_chat_template(
        [*messages, {"role": "user", "content": prompt}],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
        strftime_now=date(2025, 1, 1).strftime,
    )
    return str(text)
