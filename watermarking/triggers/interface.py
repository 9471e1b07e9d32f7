"""The trainer interface and its measurements, for text models and image models."""

import random
from abc import ABC, abstractmethod
from typing import NamedTuple

from watermarking.adapters.adapter import Adapter
from watermarking.models.compatibility import AdaptableModel
from watermarking.models.process_state import flush_denormals
from watermarking.progress import report_progress
from watermarking.training.inputs import TrainingInputs
from watermarking.training.random_state import TorchRandomState
from watermarking.training.shadows import validate_shadows


class SuccessRates(NamedTuple):
    """The paper's watermark success rate (WSR) for each polarity. It decides no verdict."""

    yang: float
    yin: float


class Divergence(NamedTuple):
    """The distance between the outputs of a marked adapter and of the unmarked one."""

    divergence: float
    """Text: the KL divergence in nats per token. Images: the mean squared change in velocity."""
    summary: str


class Trainer(ABC):
    """Trains the triggers of one release into `adapter`, at the adapter's rank.

    With a seed, it leaves the caller's global random state unchanged.
    """

    def __init__(self, model: AdaptableModel, adapter: Adapter, inputs: TrainingInputs) -> None:
        self.step_count = 0
        """The number of optimizer steps that `train` ran."""
        self._adapter = adapter
        self._inputs = inputs
        self._config = inputs.config
        self._given_shadows = validate_shadows(model, inputs.shadows)
        self._rng = random.Random(inputs.config.seed)
        self._random_state = TorchRandomState(inputs.config.seed, model.device)

    def train(self) -> Adapter:
        """Return the marked adapter. Raise WeakMarkError if the loss overflows."""
        with self._random_state.activate_state(), flush_denormals():
            return self._train()

    def measure_divergence(self, marked: Adapter) -> Divergence:
        """Compare `marked` with the unmarked adapter on held-out prompts, the owner's if any."""
        report_progress("Measuring the divergence on held-out prompts")
        with self._random_state.activate_state():
            return self._measure_divergence(marked)

    @abstractmethod
    def _train(self) -> Adapter: ...

    @abstractmethod
    def _measure_divergence(self, marked: Adapter) -> Divergence: ...
