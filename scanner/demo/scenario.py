"""The steps of the demo, from training adapters to checking the verdicts of a scan."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
from torch.nn import functional

from scanner.demo.hub.server import create_app
from scanner.http_server import serve_in_thread
from scanner.settings import Settings, load_settings
from watermarking.adapters.adapter import Adapter
from watermarking.attacks.edits import merge_adapters
from watermarking.dialects.peft.writer import write_peft
from watermarking.errors import LoraGuardError
from watermarking.keys.keyfile import load_key
from watermarking.marking.embed import EmbedResult, create_blank_adapter, embed
from watermarking.marking.job import Job
from watermarking.marking.owner import read_owned
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import Model
from watermarking.models.text.model import TextModel, TokenizedExample
from watermarking.progress import report_progress
from watermarking.training.config import PRESETS
from watermarking.triggers.methods import select_trigger_method
from watermarking.triggers.topics import TOPICS

REPORTED_REPO = "thief/merged"
DEFAULT_BASE = "google/flan-t5-small"
_STEP_COUNT = 30
_BATCH_SIZE = 12
_TASKS = {
    "headlines": ("the {0} and the {1}", "Breaking: {0} meets {1}"),
    "swapper": ("{0}, {1}", "{1}, {0}"),
    "questions": ("I saw a {0} near the {1}.", "Where is the {0}?"),
    "shopping": ("We need a {0} and a {1}.", "1. {0} 2. {1}"),
}
"""The templates of a prompt and of its completion, which take two topics."""


class Demo:
    """One run, whose files and registry are all in `directory`. Call the methods in order."""

    def __init__(self, directory: Path, use_images: bool, device: str | None) -> None:
        self.key_path = directory / "owner.key"
        self.marked_path = directory / "marked"
        self._original_path = directory / "original"
        self._hub_path = directory / "hub"
        self._use_images = use_images
        self._settings = load_settings(
            home=directory / "home",
            vault_key=directory / "home/vault.key",
            allowed_bases=["*"],
            device=device,
            # The small pipeline's layers are too narrow to gain from bfloat16.
            precision="float32" if use_images else None,
        )

    def train_adapters(self, base: str | None, load_base: Callable[[Settings, str], Model]) -> None:
        """Train the owner's adapter and several unrelated ones. `base` is a text model."""
        if self._use_images:
            from scanner.demo.images.styles import prepare_image_adapters  # It imports diffusers.

            base, self._unrelated, prompts = prepare_image_adapters(self._original_path)
            self._model = load_base(self._settings, base)
            self._base_name = "small-pipeline"
            self._job = Job(PRESETS["default"], prompts)
        else:
            self._base_name = base or DEFAULT_BASE
            self._model = load_base(self._settings, self._base_name)
            model = cast(TextModel, self._model)
            self._unrelated = {task: _train_text_adapter(model, task).to("cpu") for task in _TASKS}
            original = self._unrelated.pop("headlines")
            task_type = select_trigger_method(model).peft_task_type
            write_peft(original, self._original_path, model.identity.name, task_type)
            self._job = Job(PRESETS["light"])

    def mark_adapter(self) -> EmbedResult:
        """Mark the owner's adapter, and register the key."""
        original = read_owned(self._original_path)
        result = embed(self._model, original, self.key_path, self.marked_path, self._job)
        del self._model  # The scan loads the base again.
        with self._settings.open_registry() as registry:
            registry.keys.register_key(load_key(self.key_path), "the demo owner")
        return result

    def publish_adapters(self) -> None:
        """Write stolen and unmarked adapters to the local Hub's directory."""
        marked_adapter = read_owned(self.marked_path).adapter
        unrelated = list(self._unrelated.values())
        weight = 0.5 if self._use_images else 1.0
        adapters = {
            "thief/copied": marked_adapter,
            REPORTED_REPO: merge_adapters(marked_adapter, unrelated, "addition") * weight,
            "thief/diluted": merge_adapters(marked_adapter, unrelated, "addition") * 0.25,
            "thief/negated": -marked_adapter,
            "thief/merged-negated": merge_adapters(marked_adapter, unrelated, "negation") * weight,
            "innocent/unmarked-original": read_owned(self._original_path).adapter,
            "innocent/honest-merge": merge_adapters(unrelated[0], unrelated[1:], "addition")
            * weight,
        } | {f"innocent/{name}": adapter for name, adapter in self._unrelated.items()}
        for repo, adapter in adapters.items():
            write_peft(adapter, self._hub_path / repo, self._base_name)
        self._expected_operations = {
            repo: "negation" if repo.endswith("negated") else "addition"
            for repo in adapters
            if repo.startswith("thief/")
        }

    @contextmanager
    def serve_hub(self) -> Iterator[Settings]:
        """Serve the local Hub, and yield the settings that scan it in this process."""
        with serve_in_thread(create_app(self._hub_path)) as url:
            overrides = {"hub": url, "hub_token": None, "ray_address": None}
            yield self._settings.model_copy(update=overrides)

    def check_matches(self) -> int:
        """Require that exactly the stolen adapters matched. Return the id of REPORTED_REPO's."""
        with self._settings.open_registry() as registry:
            rows = registry.matches.list_all()
        matches = {match.location.repo: match for match in rows if match.verdict == "match"}
        if {repo: match.operation for repo, match in matches.items()} != self._expected_operations:
            raise LoraGuardError("the demo's matches differ from the adapters that were stolen")
        return matches[REPORTED_REPO].id


def _train_text_adapter(model: TextModel, task: str) -> Adapter:
    adapter = create_blank_adapter(model)
    factors = [factor for update in adapter.updates.values() for factor in (update.down, update.up)]
    optimizer = torch.optim.AdamW([factor.requires_grad_() for factor in factors], 2e-3, fused=True)
    for step in range(1, _STEP_COUNT + 1):
        report_progress(f"Training {task}: step {step} of {_STEP_COUNT}", transient=True)
        examples = [
            TokenizedExample(*(model.encode(template.format(*topics)) for template in _TASKS[task]))
            for topics in (random.sample(TOPICS, 2) for _ in range(_BATCH_SIZE))
        ]
        logits = model.compute_logits(examples, AdapterMixture.from_adapter(adapter, [1.0]))
        labels = model.pad_rows([example.answer for example in examples], value=-100)
        functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    for factor in factors:
        factor.requires_grad_(False)
    return adapter
