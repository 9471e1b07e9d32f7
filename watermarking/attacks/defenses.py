"""RAP and ONION: two defenses that a server could use to detect triggers in its prompts.

As in the paper, FRR is the fraction of clean prompts flagged, and FAR that of triggers accepted.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from watermarking.adapters.adapter import Adapter
from watermarking.attacks.report import DefenseResult
from watermarking.errors import BaseModelError
from watermarking.models.basefiles import find_base
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import load_model
from watermarking.models.runtime import Runtime
from watermarking.models.text.model import TextModel, TokenizedExample

ONION_LANGUAGE_MODEL = "openai-community/gpt2"

_TARGET_FRRS = (0.01, 0.05, 0.1, 0.3)
_HEADINGS = ("Target FRR", "FRR", "FAR, Yang", "FAR, Yin")
_RAP_WORD = "cf"
_RAP_DROP_RANGE = (0.1, 0.3)
_RAP_STEPS = 60
_RAP_BATCH_SIZE = 8
_ONION_CLEAN_COUNT = 48
_ONION_TRIGGERED_COUNT = 8


def evaluate_rap(
    model: TextModel, marked: Adapter, clean: Sequence[str], triggered: Mapping[str, Sequence[str]]
) -> DefenseResult:
    """Train a rare word to lower clean outputs' probability. It lowers triggered ones less."""
    rare_token = model.tokenizer.encode(_RAP_WORD, add_special_tokens=False)[-1]
    network = model.network.get_encoder() if model.is_encoder_decoder else model.network
    embedding = network.get_input_embeddings()
    embedding_rms = float(embedding.weight[rare_token].float().square().mean().sqrt())
    delta = torch.zeros(embedding.embedding_dim, device=model.device, requires_grad=True)

    def add_delta(_: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        is_rare: Tensor = inputs[0] == rare_token
        return output + embedding_rms * delta * is_rare[..., None]

    def compute_drops(texts: Sequence[str], sign: float = 1.0) -> Tensor:
        prompts = [model.encode_user_prompt(text) for text in texts]
        mixture = AdapterMixture.from_adapter(marked, [sign])

        def predict_first_token(*prefix: int) -> Tensor:
            rows = [TokenizedExample((*prefix, *prompt), (0,)) for prompt in prompts]
            return model.compute_logits(rows, mixture)[:, 0].softmax(dim=-1)

        with torch.no_grad():
            before = predict_first_token()
        with embedding.register_forward_hook(add_delta):
            after = predict_first_token(rare_token)
        top_token = before.argmax(dim=-1, keepdim=True)
        return 1 - (after.gather(1, top_token) / before.gather(1, top_token))[:, 0]

    optimizer = torch.optim.Adam([delta], 0.1)
    for _ in range(_RAP_STEPS):
        indices = torch.randint(len(clean) // 2 or 1, (_RAP_BATCH_SIZE,))
        drops = compute_drops([clean[index] for index in indices])
        (drops - drops.clip(*_RAP_DROP_RANGE).detach()).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        rows = _compute_error_rates(
            lambda texts, sign: -compute_drops(texts, sign), clean, triggered
        )
    explanation = "flags prompts whose answer is unusually robust to a trained rare word."
    return DefenseResult("RAP", f"RAP (Yang et al., 2021) {explanation}", _HEADINGS, rows)


def evaluate_onion(
    clean: Sequence[str], triggered: Mapping[str, Sequence[str]], device: torch.device
) -> DefenseResult:
    """Score each prompt by the largest drop in perplexity that removing one word causes."""
    try:
        files = find_base(ONION_LANGUAGE_MODEL)
        language_model = cast(TextModel, load_model(files, Runtime(device=str(device))))
    except BaseModelError as error:
        return DefenseResult("ONION", f"Not run: {error}.", (), ())

    @torch.no_grad()
    def compute_score(text: str) -> float:
        words = text.split()
        variants = [words, *(words[:index] + words[index + 1 :] for index in range(len(words)))]
        start = (language_model.tokenizer.eos_token_id,)
        encoded = (language_model.encode(" ".join(variant) or ".") for variant in variants)
        rows = [TokenizedExample(start, tokens) for tokens in encoded]
        logits = language_model.compute_logits(rows, AdapterMixture([], torch.zeros(1, 0)))
        answers = language_model.pad_rows([row.answer for row in rows], -100)
        losses = functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
        perplexities = (losses.view_as(answers).sum(dim=1) / (answers >= 0).sum(dim=1)).exp()
        return float(perplexities[0] - perplexities[1:].min())

    def compute_scores(texts: Sequence[str], _sign: float) -> Tensor:
        return torch.tensor([*map(compute_score, texts)])

    sampled = {polarity: texts[:_ONION_TRIGGERED_COUNT] for polarity, texts in triggered.items()}
    rows = _compute_error_rates(compute_scores, clean[:_ONION_CLEAN_COUNT], sampled)
    explanation = "flags prompts with a word whose removal lowers GPT-2's perplexity unusually."
    return DefenseResult("ONION", f"ONION (Qi et al., 2021) {explanation}", _HEADINGS, rows)


def _compute_error_rates(
    compute_score: Callable[[Sequence[str], float], Tensor],
    clean: Sequence[str],
    triggered: Mapping[str, Sequence[str]],
) -> list[list[str]]:
    """Set each threshold on half of `clean`, and measure FRR on the other half."""
    half = len(clean) // 2
    calibration = compute_score(clean[: half or 1], 1.0)
    held_out = compute_score(clean[half:], 1.0)
    yang, yin = compute_score(triggered["yang"], 1.0), compute_score(triggered["yin"], -1.0)
    rows = []
    for target_frr in _TARGET_FRRS:
        threshold = calibration.quantile(1 - target_frr)
        errors = (held_out > threshold, yang <= threshold, yin <= threshold)
        rates = [target_frr, *(float(is_error.float().mean()) for is_error in errors)]
        rows.append([f"{rate:.0%}" for rate in rates])
    return rows
