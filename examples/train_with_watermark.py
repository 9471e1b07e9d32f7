"""Train a LoRA on its task and its watermark together, with `transformers.Trainer`.

python examples/train_with_watermark.py --key owner.key --out marked
loraguard verify marked --key owner.key
"""

import argparse
import tempfile
from itertools import permutations

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from watermarking import WatermarkLoss
from watermarking.marking.job import Job
from watermarking.progress import observe_progress


class WatermarkingTrainer(Trainer):
    """A trainer that adds the watermark loss to the task loss."""

    def __init__(self, *args, watermark, **kwargs):
        super().__init__(*args, **kwargs)
        self.watermark = watermark

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training:
            loss = loss + self.watermark()
        return (loss, outputs) if return_outputs else loss


def print_progress(progress):
    if not progress.transient:
        print(progress.message)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--key", required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--base", default="google/flan-t5-small")
    parser.add_argument("--steps", type=int, default=250)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.base)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q", "v"], task_type="SEQ_2_SEQ_LM")
    model = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(options.base), config)

    # Replace this toy task, which is to name the larger of two numbers, with yours.
    numbers = permutations(range(30), 2)
    pairs = [(f"{first} or {second}?", f"{max(first, second)} wins") for first, second in numbers]
    examples = [tokenizer(prompt, text_target=answer) for prompt, answer in pairs]
    job = Job(prompts=[prompt for prompt, _ in pairs])

    with tempfile.TemporaryDirectory() as directory, observe_progress(print_progress):
        WatermarkingTrainer(
            model,
            TrainingArguments(
                directory,
                max_steps=options.steps,
                learning_rate=5e-3,
                logging_steps=25,
                save_strategy="no",
                dataloader_pin_memory=False,
            ),
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=examples,
            watermark=WatermarkLoss(model, options.key, job=job),
        ).train()
    model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
