"""The reference data and adapters, and plain PEFT code that trains and evaluates adapters."""

import csv
import json
import math
import os
import random
import sys
from pathlib import Path

import platformdirs
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from watermarking import read_adapter

CACHE_DIRECTORY = Path(platformdirs.user_cache_dir("loraguard")) / "benchmarks"
BASES = {
    "flan": "google/flan-t5-small",
    "large": "google/flan-t5-large",
    "gpt2": "gpt2",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
SMOL_ADAPTER = "adapters/wild/SmolLM2-135M-Instruct-1"
TASKS = ("banking77", "cola", "disflqa", "e2e", "gsm8k", "ntrex_en_de", "trec", "xquad")
SST2_PROMPT = "Review: {}\nSentiment:"
SST2_LABELS = ("negative", "positive")


def get_reference_directory():
    directory = Path(os.environ.get("LORAGUARD_REFERENCE", "")).resolve()
    if not (directory / "adapters").is_dir():
        sys.exit(
            "Skipped: set LORAGUARD_REFERENCE to the directory of reference adapters and data."
        )
    return directory


def read_task_pairs(task, *, reverse=False):
    """Return (input, target) pairs. `reverse` swaps them, which makes a different task."""
    path = get_reference_directory() / f"data/tasks/{task}.jsonl"
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    pairs = [(row["input"], row["target"]) for row in rows]
    return [pair[::-1] for pair in pairs] if reverse else pairs


def read_sst2(split):
    """Return (sentence, label) pairs."""
    with (get_reference_directory() / f"data/sst2/{split}.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [(row["sentence"], SST2_LABELS[int(row["label"])]) for row in rows]


def read_sst2_pairs(split):
    """Return (prompt, label) pairs."""
    return [(SST2_PROMPT.format(sentence), label) for sentence, label in read_sst2(split)]


def read_adapters(paths):
    return [read_adapter(path).adapter for path in paths]


def prepare_adapters(model_name):
    """Return the path of the owner's adapter, and the paths of unrelated ones to merge it with."""
    directory = get_reference_directory() / "adapters"
    base = BASES[model_name]
    if model_name == "gpt2":
        return directory / "wild/gpt2-5", [directory / f"wild/gpt2-{index}" for index in (2, 3, 6)]
    if model_name == "smol":
        tasks = ("e2e", "gsm8k", "disflqa")
        others = [train_adapter(base, task, read_task_pairs(task), steps=40) for task in tasks]
        return get_reference_directory() / SMOL_ADAPTER, others
    if model_name == "large":
        datasets = {task: read_task_pairs(task) for task in TASKS}
        datasets["e2e-back"] = read_task_pairs("e2e", reverse=True)
        others = [train_adapter(base, task, pairs, steps=25) for task, pairs in datasets.items()]
        pairs = read_sst2_pairs("train")
        return train_adapter(base, "sst2", pairs, steps=60, learning_rate=5e-4), others
    others = [directory / "trained" / task for task in ("cola", "disflqa", "e2e", "gsm8k", "trec")]
    for task in ("banking77", "ntrex_en_de", "xquad"):
        others.append(train_adapter(base, task, read_task_pairs(task)))
    return directory / "trained/sst2", [*others, directory / "wild/flan-t5-small-2"]


def load_base(base):
    """Load a network in float32 and its tokenizer, with transformers alone."""
    is_seq2seq = AutoConfig.from_pretrained(base).is_encoder_decoder
    model_class = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model_class.from_pretrained(base, dtype=torch.float32).eval(), tokenizer


def load_peft_model(base, adapter_directory):
    network, tokenizer = load_base(base)
    return PeftModel.from_pretrained(network, adapter_directory).eval(), tokenizer


def train_adapter(base, name, pairs, seed=0, steps=150, learning_rate=2e-3):
    """Train a rank-8 adapter on `pairs` unless it is cached, and return its directory."""
    directory = CACHE_DIRECTORY / base.replace("/", "--") / f"{name}-{seed}"
    if directory.exists():
        return directory
    torch.manual_seed(seed)
    rng = random.Random(seed)
    network, tokenizer = load_base(base)
    is_seq2seq = network.config.is_encoder_decoder
    task_type = "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"
    if network.num_parameters() > 5e8:
        network.bfloat16()  # Autocast would convert every weight at every step.
    model = get_peft_model(network, LoraConfig(r=8, lora_alpha=8, task_type=task_type))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, learning_rate)
    options = {"padding": True, "truncation": True, "max_length": 48, "return_tensors": "pt"}
    for _ in range(steps):
        examples = rng.sample(pairs, 8)
        if is_seq2seq:
            batch, answers = (tokenizer(texts, **options) for texts in zip(*examples, strict=True))
        else:
            texts = [f"{prompt[:120]}\n{target}" for prompt, target in examples]
            batch = answers = tokenizer(texts, **options)
        labels = answers["input_ids"].masked_fill(answers["attention_mask"] == 0, -100)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


def generate_answers(model, tokenizer, prompts, max_tokens):
    """Decode greedily, for up to `max_tokens` tokens."""
    is_seq2seq = model.config.is_encoder_decoder
    padding_side = "right" if is_seq2seq else "left"
    inputs = tokenizer(prompts, padding=True, padding_side=padding_side, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    answers = output[:, 0 if is_seq2seq else inputs["input_ids"].shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(answers, skip_special_tokens=True)]


@torch.no_grad()
def measure_quality(base, adapter_directory):
    """Measure SST-2 accuracy for an encoder-decoder, and perplexities for a decoder."""
    model, tokenizer = load_peft_model(base, adapter_directory)
    if model.config.is_encoder_decoder:
        pairs = sorted(read_sst2_pairs("dev"), key=lambda pair: len(pair[0]))
        correct_count = 0
        for start in range(0, len(pairs), 64):
            prompts, labels = zip(*pairs[start : start + 64], strict=True)
            answers = generate_answers(model, tokenizer, list(prompts), 2)
            correct_count += sum(map(str.__eq__, answers, labels))
        return {"accuracy": round(100 * correct_count / len(pairs), 2)}
    articles = dict.fromkeys(prompt.split("context: ")[1] for prompt, _ in read_task_pairs("xquad"))
    news = [english for english, _ in read_task_pairs("ntrex_en_de")]
    corpora = {
        "wikipedia": list(articles)[150:230],
        "news": [" ".join(news[start : start + 20]) for start in range(0, 240, 20)],
    }
    perplexities = {}
    for name, documents in corpora.items():
        rows = [tokenizer(text, return_tensors="pt")["input_ids"][:, :1024] for text in documents]
        losses = [float(model(input_ids=row, labels=row).loss) * (row.numel() - 1) for row in rows]
        perplexities[name] = round(math.exp(sum(losses) / sum(row.numel() - 1 for row in rows)), 3)
    return perplexities
