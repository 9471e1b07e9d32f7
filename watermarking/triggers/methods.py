"""The method that trains and tests triggers, for each kind of base model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from watermarking.adapters.adapter import Adapter, LazyAdapter
from watermarking.errors import AdapterError
from watermarking.keys.packets import Packet, list_probes
from watermarking.models.compatibility import find_base_mismatch
from watermarking.models.diffusion.model import DiffusionModel
from watermarking.models.hooks import AdapterMixture
from watermarking.models.loading import Model
from watermarking.models.text.model import TextModel
from watermarking.progress import report_progress
from watermarking.results.trials import DetectionResult
from watermarking.training.inputs import TrainingInputs
from watermarking.triggers.image.detection import run_denoiser_test
from watermarking.triggers.image.success import measure_success_rates
from watermarking.triggers.image.trainer import ImageTrainer
from watermarking.triggers.interface import SuccessRates, Trainer
from watermarking.triggers.requests import TriggerTestRequest
from watermarking.triggers.text.detection import run_trigger_test
from watermarking.triggers.text.screening import ScreeningResults, screen_suspects
from watermarking.triggers.text.success import compute_exact_matches
from watermarking.triggers.text.trainer import TextTrainer


class TriggerMethod(ABC):
    """Trains and tests triggers on one loaded base model."""

    model: Model
    peft_task_type: str | None = None

    @abstractmethod
    def create_trainer(
        self, adapter: Adapter, packets: Sequence[Packet], inputs: TrainingInputs
    ) -> Trainer:
        """Create a trainer that embeds the triggers of `packets` in `adapter`."""

    @abstractmethod
    def measure_success(self, adapter: Adapter, packets: Sequence[Packet]) -> SuccessRates:
        """Measure one output per bare trigger, under the sign that activates the trigger."""

    def run_test(
        self, suspect: LazyAdapter, packets: Sequence[Packet], *, thorough: bool = False
    ) -> DetectionResult:
        """Run the trigger test without screening. With `thorough`, no scale is omitted."""
        return self._run_request(TriggerTestRequest(suspect, packets, thorough=thorough))

    def run_requests(self, requests: Sequence[TriggerTestRequest]) -> list[DetectionResult]:
        """Screen `requests` together, then test those that screening did not clear."""
        results: dict[TriggerTestRequest, DetectionResult] = {}
        for request in requests:
            if mismatch := find_base_mismatch(self.model, request.packets[0].triggers):
                results[request] = DetectionResult(skip_message=mismatch)
        runnable = [request for request in requests if request not in results]
        results |= self._screen_requests(runnable)
        return [results.get(request) or self._run_request(request) for request in requests]

    def _run_request(self, request: TriggerTestRequest) -> DetectionResult:
        report_progress(f"Testing the triggers on {self.model.identity.name}", transient=True)
        try:
            return self._test_suspect(request)
        except AdapterError as error:
            return DetectionResult(skip_message=str(error))

    def _screen_requests(self, requests: Sequence[TriggerTestRequest]) -> ScreeningResults:
        """Screen in shared batches. By default, `_test_suspect` screens one suspect at a time."""
        return {}

    @abstractmethod
    def _test_suspect(self, request: TriggerTestRequest) -> DetectionResult:
        """Run the test. Raise AdapterError if the suspect cannot be loaded."""


class TextTriggerMethod(TriggerMethod):
    """A trigger is a sequence of words from the model's word pool, and so is its target."""

    def __init__(self, model: TextModel) -> None:
        self.model: TextModel = model
        self.peft_task_type = "SEQ_2_SEQ_LM" if model.is_encoder_decoder else "CAUSAL_LM"

    def create_trainer(
        self, adapter: Adapter, packets: Sequence[Packet], inputs: TrainingInputs
    ) -> Trainer:
        return TextTrainer(self.model, adapter, list_probes(packets), inputs)

    def measure_success(self, adapter: Adapter, packets: Sequence[Packet]) -> SuccessRates:
        probes = list_probes(packets)
        rows = [self.model.tokenize_probe(probe) for probe in probes]
        signs = torch.tensor([probe.sign for probe in probes])
        mixture = AdapterMixture.from_adapter(adapter, signs)
        matches = compute_exact_matches(self.model, rows, mixture)
        return SuccessRates(float(matches[signs > 0].mean()), float(matches[signs < 0].mean()))

    def _screen_requests(self, requests: Sequence[TriggerTestRequest]) -> ScreeningResults:
        return screen_suspects(self.model, requests)

    def _test_suspect(self, request: TriggerTestRequest) -> DetectionResult:
        thorough = request.thorough
        return run_trigger_test(self.model, request.suspect, request.packets, thorough=thorough)


class ImageTriggerMethod(TriggerMethod):
    """A trigger is a prompt of pseudowords, and its target is a color mosaic."""

    def __init__(self, model: DiffusionModel) -> None:
        self.model: DiffusionModel = model

    def create_trainer(
        self, adapter: Adapter, packets: Sequence[Packet], inputs: TrainingInputs
    ) -> Trainer:
        return ImageTrainer(self.model, adapter, packets, inputs)

    def measure_success(self, adapter: Adapter, packets: Sequence[Packet]) -> SuccessRates:
        return measure_success_rates(self.model, adapter, -adapter, packets)

    def _test_suspect(self, request: TriggerTestRequest) -> DetectionResult:
        screening_packets = request.secret_packets if request.screening_mode else ()
        return run_denoiser_test(self.model, request.suspect, request.packets, screening_packets)


def select_trigger_method(model: Model) -> TriggerMethod:
    """Return the method that trains and tests triggers on `model`."""
    return TextTriggerMethod(model) if isinstance(model, TextModel) else ImageTriggerMethod(model)
