"""The watermark loss for an owner's training loop: the paper's equation 9."""

import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from watermarking.adapters.adapter import Adapter, LowRank
from watermarking.errors import AdapterError
from watermarking.files import StrPath
from watermarking.keys.keyfile import load_or_generate_key, lock_key_for_release, save_key
from watermarking.keys.packets import list_probes
from watermarking.marking.job import Job
from watermarking.models.basefiles import find_base
from watermarking.models.text.model import TextModel
from watermarking.models.text.vocabulary import load_tokenizer
from watermarking.triggers.text.losses import YinYangLoss
from watermarking.triggers.text.trainer import TextTrainer


class WatermarkLoss:
    """The Yin and Yang losses of a PEFT model. Call it once per step, and add it to the task loss.

    Constructing it adds a release to the key at `key_path`, which is created if it is missing.
    With `resume`, it continues to train the key's latest release.
    """

    def __init__(
        self,
        peft_model: Any,
        key_path: StrPath,
        *,
        base: StrPath | None = None,
        job: Job | None = None,
        resume: bool = False,
    ) -> None:
        self._network = network = peft_model.get_base_model()
        self._adapter_name: str = peft_model.active_adapter
        self._layers = {
            path: layer
            for path, layer in network.named_modules()
            if self._adapter_name in getattr(layer, "lora_A", ())
        }
        if not self._layers or any(layer.lora_variant for layer in self._layers.values()):
            raise AdapterError("the watermark loss needs a plain LoRA on linear layers")
        if not network.can_generate():
            raise AdapterError("the watermark loss needs a model that generates text")
        revision = None if base else getattr(network.config, "_commit_hash", None)
        files = find_base(os.fspath(base or network.name_or_path), revision=revision)
        # The test will use the base's original tokenizer, however the owner has configured theirs.
        with files.isolate_files() as directory:
            tokenizer = load_tokenizer(directory)
        self._create_text_model = partial(TextModel, network, tokenizer, files.identity)
        self._job = job or Job()
        part = self._create_text_model().create_trigger_part(self._get_adapter().layout)
        key_path = Path(key_path)
        if resume:
            key = load_or_generate_key(key_path)
        else:
            with lock_key_for_release(key_path) as previous_key:
                key = previous_key.with_release(part)
                save_key(key, key_path)
        latest = key.releases[-1].triggers if key.releases else None
        if latest is None or latest.binding != part.binding:
            raise AdapterError(f"{key_path} has no latest release for this base and these modules")
        self._probes = list_probes(key.derive_packets(key.releases[-1]))
        self.answered = 0.0
        """The fraction of the last call's triggers that produced their complete target."""

    def __call__(self) -> Tensor:
        """Compute the scalar loss on a new batch of triggers."""
        modes = [(module, module.training) for module in self._network.modules()]
        # This disables dropout, and also checkpointing, which would recompute without the hooks.
        self._network.eval()
        try:
            # PEFT already applies the adapter once, so the hooks add only the difference.
            loss, self.answered = self._watermark_loss(self._get_adapter(), applied_scale=1.0)
        finally:
            for module, training in modes:
                module.training = training
        return loss

    @cached_property
    def _watermark_loss(self) -> YinYangLoss:
        """The loss, created lazily because a trainer first moves the model to its device."""
        model = self._create_text_model()
        zero_updates = {
            path: LowRank(update.down.detach(), update.up.detach() * 0)
            for path, update in self._get_adapter().updates.items()
        }
        with torch.autocast(model.device.type, enabled=False):
            trainer = TextTrainer(model, Adapter(zero_updates), self._probes, self._job)
            loss = trainer.create_watermark_loss()
        self._network.zero_grad()
        return loss

    def _get_adapter(self) -> Adapter:
        """Return the current PEFT factors, attached to the autograd graph."""
        updates = {}
        for path, layer in self._layers.items():
            up = layer.lora_B[self._adapter_name].weight * layer.scaling[self._adapter_name]
            updates[path] = LowRank(layer.lora_A[self._adapter_name].weight, up)
        return Adapter(updates)
