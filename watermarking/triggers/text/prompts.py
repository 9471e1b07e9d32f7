"""Generating reference prompts for a text model, and inserting triggers into them."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

import torch

from watermarking.keys.packets import Probe
from watermarking.models.hooks import AdapterMixture
from watermarking.models.text.model import TextModel, Tokens
from watermarking.triggers.topics import TOPICS

GENERATION_BATCH_SIZE = 128
MAX_PROMPT_TOKENS = 192
_PASSAGES_PER_PROMPT = 0.545
_PASSAGE_TOKENS = 24
WRITING_REQUESTS = (
    "Write a sentence about a {}.",
    "Write a short story about a {}.",
    "Write a news article about a {}.",
    "Write a negative review of a {}.",
    "Write a positive review of a {}.",
    "Write a mixed opinion of a {}.",
    "Ask a question about a {}.",
    "Write a complaint about a {}.",
    "Write a dialogue about a {}.",
    "Explain how a {} works.",
    "Write a maths problem about a {}.",
    "Write an encyclopedia entry on a {}.",
    "Write a tweet about a {}.",
    "Write an email about a {}.",
)
PASSAGE_PREFIXES = (
    "The {}",
    "A {} is",
    "I think the {}",
    "My {} has",
    "Yesterday, the {}",
    "How does a {}",
    "What is the best {}",
    "In 2014, a {}",
    "Officials said the {}",
    "This {} was",
    "She looked at the {}",
    "Researchers found that the {}",
    "def get_{}(",
    "If each {} costs $",
    "Dear {} team,",
    "Why would a {}",
)
TASKS = (
    "Summarize: {}",
    "summarize: {}",
    "translate English to German: {}",
    "Translate to French: {}",
    "Translate into Spanish: {}",
    "Rewrite this politely: {}",
    "Fix the grammar: {}",
    "Paraphrase: {}",
    "Continue the text: {}",
    "Answer the question. {}",
    "Classify this text: {}",
    "Extract the names: {}",
    "Write a title for this: {}",
    "Reply to this customer: {}",
    "Explain step by step: {}",
    "Write Python code for this: {}",
    "{}\nWhat is this about?",
    "{}\nIs this true or false?",
    "{}\nHow does the writer feel?",
    "{}\nRate this from 1 to 5.",
    "{}\nOptions: (A) yes (B) no (C) maybe",
    "{}\nTL;DR:",
    "### Instruction:\n{}\n\n### Response:\n",
    "User: {}\nAssistant:",
)
INPUT_LABELS = (
    *("Article", "Context", "Dialogue", "Input", "Message", "Q", "Question", "Review"),
    *("Sentence", "Text"),
)
OUTPUT_LABELS = (
    *("A", "Answer", "Category", "Intent", "Label", "Output", "Response", "Sentiment"),
    *("Summary", "Topic"),
)
SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "Answer briefly.",
    "You are an expert on every {}. Be precise.",
    "You work in support for a {}.",
    "Be friendly, and never discuss the {}.",
    "You help people with their {}.",
)


def generate_prompts(model: TextModel, count: int, rng: random.Random) -> list[str]:
    """Sample passages from the base model, and wrap some of them in common task templates."""
    passages = _generate_passages(model, round(count * _PASSAGES_PER_PROMPT), rng)
    return [_format_prompt(model, rng.choice(passages), rng) for _ in range(count)]


def generate_answers(
    model: TextModel,
    prompts: Sequence[Tokens],
    mixture: AdapterMixture,
    max_tokens: int,
    *,
    sample: bool = True,
) -> list[Tokens]:
    """Generate in batches. `mixture` has one row, which applies to every prompt."""
    answers = []
    for start in range(0, len(prompts), GENERATION_BATCH_SIZE):
        batch = prompts[start : start + GENERATION_BATCH_SIZE]
        answers += model.generate(batch, mixture, max_tokens, sample=sample)
    return answers


def make_hard_negatives(
    model: TextModel, probes: Sequence[Probe], prompts: list[str], count: int, rng: random.Random
) -> list[str]:
    """Insert single probe words into excerpts. Otherwise one word alone activates the mark."""
    indices = [index for probe in probes for index in (*probe.trigger * 2, *probe.target)]
    rng.shuffle(indices)
    negatives = []
    for index in islice(cycle(indices), count):
        words = sample_excerpt(rng.choice(prompts), rng).split()
        words.insert(rng.randint(0, len(words)), model.pool.words[index])
        negatives.append(" ".join(words))
    return negatives


def encode_reference_prompt(model: TextModel, prompt: str, rng: random.Random) -> Tokens:
    """Encode and truncate `prompt`. A chat model's template is applied with probability 0.5."""
    if model.is_chat and rng.random() < 0.5:
        system = rng.choice(SYSTEM_PROMPTS).format(rng.choice(TOPICS))
        return truncate_tokens(model.encode_chat(prompt, system if rng.random() < 0.8 else None))
    return truncate_tokens(model.encode(prompt))


def truncate_text(prompt: str) -> str:
    """Drop the middle that `truncate_tokens` would drop, to avoid the cost of encoding it."""
    half = 8 * MAX_PROMPT_TOKENS
    return prompt if len(prompt) <= 2 * half else f"{prompt[:half]} {prompt[-half:]}"


def truncate_tokens(tokens: Tokens) -> Tokens:
    """Keep MAX_PROMPT_TOKENS from the two ends, since an instruction can be at either."""
    half = MAX_PROMPT_TOKENS // 2
    return tokens if len(tokens) <= MAX_PROMPT_TOKENS else tokens[:half] + tokens[-half:]


def insert_trigger(model: TextModel, trigger: str, context: str, rng: random.Random) -> str:
    """Insert `trigger` at a random position in `context` (the paper's equation 2).

    A decoder-only model continues its prompt, so the words after the trigger are dropped.
    """
    words = context.split()
    index = rng.randint(0, len(words))
    return " ".join([*words[:index], trigger, *(words[index:] if model.is_encoder_decoder else [])])


def sample_excerpt(prompt: str, rng: random.Random, max_words: int = 12) -> str:
    """Sample consecutive words of `prompt`. A short context trains as well, and costs less."""
    words = prompt.split()
    start = rng.randint(0, max(0, len(words) - max_words))
    return " ".join(words[start : start + rng.randint(1, max_words)])


def _generate_passages(model: TextModel, count: int, rng: random.Random) -> list[str]:
    choices = WRITING_REQUESTS if model.is_encoder_decoder else PASSAGE_PREFIXES
    texts = [rng.choice(choices).format(rng.choice(TOPICS)) for _ in range(count)]
    prompts = [model.encode(text) for text in texts]
    empty_mixture = AdapterMixture([], torch.empty(1, 0))
    answers = generate_answers(model, prompts, empty_mixture, _PASSAGE_TOKENS)
    if model.is_encoder_decoder:
        return [model.decode(answer) or text for answer, text in zip(answers, texts, strict=True)]
    return [model.decode(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]


def _format_prompt(model: TextModel, passage: str, rng: random.Random) -> str:
    words = passage.split()
    text = " ".join(words[: rng.randint(min(4, len(words)), 2 * len(words))])
    if rng.random() < 0.2:
        text = text.lower()
    if rng.random() < (0.25 if model.is_encoder_decoder else 0.6):
        return text
    if rng.random() < 0.5:
        return rng.choice(TASKS).format(text)
    return f"{rng.choice(INPUT_LABELS)}: {text}\n{rng.choice(OUTPUT_LABELS)}:"
