"""Testing dense weights, in a model or saved inside an adapter, under several keys."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain

from torch import Tensor

from watermarking.adapters.adapter import Adapter, LazyAdapter, LowRank
from watermarking.adapters.coverage import get_module_name
from watermarking.checkpoints import difference
from watermarking.checkpoints.difference import BaseWeights, Shape
from watermarking.checkpoints.matrices import Matrices, MatrixSizeError, index_matrices
from watermarking.detection.bases import BaseLocator
from watermarking.detection.detector import Detector, KeyTest, ReleaseTest, list_tests
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import AdapterError, BaseModelError
from watermarking.keys.key import Key
from watermarking.keys.packets import find_carrier
from watermarking.module_names import find_shared_modules, normalize_module_name
from watermarking.progress import report_progress
from watermarking.results.verdicts import ReleaseResult

_MIN_CONTAMINATION_Z = 5.0
"""Eight trained adapters scored under 3 on their original bases, and six over 60 after merging."""
_SubtractBase = Callable[[BaseWeights, str, Shape], tuple[Tensor, LowRank | None]]
UNBOUND_BASE_REASON = (
    "the subtracted base is not bound to the release, and a base that contains the mark "
    "would make an unmarked model appear marked"
)


@dataclass
class Extraction:
    """The updates that a suspect's dense weights contain in the modules of one test."""

    test: ReleaseTest
    uses_given_base: bool = False
    """Whether the user's base is subtracted although the release names another."""
    differences: dict[str, LowRank] = field(default_factory=dict)
    """The weights minus the base."""
    projections: dict[str, LowRank] = field(default_factory=dict)
    """The weights projected on a tag's carriers, with no base subtracted."""
    errors: list[str] = field(default_factory=list)
    """Why a module, or the base, could not be read in full."""
    shape_mismatches: list[str] = field(default_factory=list)
    unrelated_modules: list[str] = field(default_factory=list)
    missing_modules: list[str] = field(default_factory=list)
    base_scores: list[float] = field(default_factory=list)
    """Each carrier row's z-score against a base that is not bound."""

    @property
    def is_base_bound(self) -> bool:
        return self.test.bound_base is not None and not self.uses_given_base

    @property
    def base_fingerprint(self) -> str | None:
        return self.test.bound_base.fingerprint if self.test.bound_base else None

    @property
    def fits_model(self) -> bool:
        return not self.shape_mismatches and bool(self.differences or self.errors)

    @property
    def skip_reason(self) -> str | None:
        """Why `differences` could miss a mark, apart from missing or reshaped modules."""
        if self.errors:
            return self.errors[0]
        if self.unrelated_modules:
            name = self.unrelated_modules[0]
            return f"its {name} is unlike the base's, so it may be of another base"
        # Subtracting a base that contains the adapter would erase a copy of it.
        if abs(sum(self.base_scores)) > _MIN_CONTAMINATION_Z * math.sqrt(len(self.base_scores)):
            return "the base seems to have the key's adapter merged into it: give the original base"
        return None


def _extract_updates(
    matrices: Matrices, extractions: Sequence[Extraction], bases: BaseLocator
) -> None:
    """Fill in `extractions`. Each matrix is read once, and then freed."""
    readers_by_module: dict[str, list[tuple[Extraction, str]]] = defaultdict(list)
    for extraction in extractions:
        for name in extraction.test.modules:
            if normalize_module_name(name) in matrices:
                readers_by_module[normalize_module_name(name)].append((extraction, name))
            else:
                extraction.missing_modules.append(name)
    module_count = len(readers_by_module)
    for number, (module, readers) in enumerate(readers_by_module.items(), start=1):
        report_progress(f"Reading whole weights: module {number} of {module_count}", transient=True)
        shapes = [extraction.test.modules[name] for extraction, name in readers]
        try:
            matrix = matrices[module](max(map(difference.get_entry_limit, shapes)))
        except AdapterError as error:
            is_size_error = isinstance(error, MatrixSizeError)
            for extraction, _ in readers:
                messages = extraction.shape_mismatches if is_size_error else extraction.errors
                messages.append(str(error))
            continue
        subtract_base = cache(partial(_subtract_base, matrix))
        for extraction, name in readers:
            _extract_module(extraction, name, matrix, bases, subtract_base)


def _subtract_base(
    matrix: Tensor, base: BaseWeights, name: str, shape: Shape
) -> tuple[Tensor, LowRank | None]:
    base_matrix = base.read_matrix(name, shape)
    return base_matrix, difference.subtract_base(matrix, base_matrix)


def _extract_module(
    extraction: Extraction, name: str, matrix: Tensor, bases: BaseLocator, subtract: _SubtractBase
) -> None:
    test = extraction.test
    shape = test.modules[name]
    if not difference.list_orientations(matrix, shape):
        extraction.shape_mismatches.append(f"the shape of its {name} is unlike the base's")
        return
    if not matrix.isfinite().all():
        extraction.errors.append(f"NaN or infinite values were left out, such as in {name}")
    module_key = (normalize_module_name(name), shape)
    packet_carrier = find_carrier(test.packets, module_key) if test.kind == "tag" else None
    carrier = packet_carrier[1] if packet_carrier else None
    if carrier and not extraction.uses_given_base:
        extraction.projections[name] = difference.project_on_carrier(matrix, carrier)
    try:
        base = bases.open_base(test, extraction.uses_given_base)
        base_matrix, update = subtract(base, name, shape)
    except BaseModelError as error:
        extraction.errors.append(str(error))
        return
    if carrier and not extraction.is_base_bound:
        extraction.base_scores += difference.correlate_with_carrier(base_matrix, carrier).tolist()
    if update:
        extraction.differences[name] = update
    else:
        extraction.unrelated_modules.append(name)


class WholeWeightTester:
    """Tests each release against the base and the module shapes that it names."""

    def __init__(
        self, detector: Detector, bases: BaseLocator, keys: Sequence[Key], only: KeyTest | None
    ) -> None:
        self._detector = detector
        self._bases = bases
        self._tests_by_key = [list_tests(key, only) for key in keys]

    def test_model(self, matrices: Matrices) -> list[list[ReleaseResult]]:
        """Return each key's results on a full checkpoint."""
        by_key = self._extract_by_key(matrices)
        return [list(self._test_model(extractions)) for extractions in by_key]

    def test_adapter(self, file: AdapterFile) -> list[list[ReleaseResult]]:
        """Return each key's results on the dense modules of `file`, and on its factors."""
        results_by_key = self._detector.run_tests(file, self._tests_by_key, thorough=True)
        if file.dense_matrices:
            by_key = self._extract_by_key(index_matrices({file.source.name: file.source}))
            for results, extractions in zip(results_by_key, by_key, strict=True):
                results[:0] = self._test_saved_modules(file, extractions)
        return results_by_key

    def _test_model(self, extractions: Sequence[Extraction]) -> Iterator[ReleaseResult]:
        """Test one key. If a release fits this model, those for other models get no skip reason."""
        fitting_bases = set()
        for extraction in extractions:
            if extraction.fits_model and not extraction.uses_given_base:
                fitting_bases.add(extraction.base_fingerprint)
        for extraction in extractions:
            is_base_shared = extraction.base_fingerprint in fitting_bases - {None}
            is_for_model = is_base_shared and not extraction.shape_mismatches
            is_required = extraction.fits_model or is_for_model or not fitting_bases
            skip_reason = _find_model_skip_reason(extraction) if is_required else None
            yield from self._run_test(extraction, skip_reason)

    def _test_saved_modules(
        self, file: AdapterFile, extractions: Sequence[Extraction]
    ) -> list[ReleaseResult]:
        results: list[ReleaseResult] = []
        tested_modules: set[str] = set()
        for extraction in extractions:
            if extraction.differences or extraction.skip_reason:
                results += self._run_test(extraction, extraction.skip_reason, file)
            tested_modules.update(map(normalize_module_name, extraction.differences))
        matrices = file.dense_matrices
        modules = {name: normalize_module_name(get_module_name(name)) for name in matrices}
        copy_counts = Counter(modules.values())
        untested = {
            name: matrices[name]
            for name, module in modules.items()
            if module not in tested_modules or copy_counts[module] > 1
        }
        for extraction in extractions:
            results += extraction.test.list_whole_matrix_skips(untested)
        return results

    def _extract_by_key(self, matrices: Matrices) -> list[list[Extraction]]:
        """Extract each test's updates, and again with the user's base if the key does not name it.

        An adapter may have been merged into a fine-tuned or dequantized variant of its base, and
        the difference between the two bases can mask the mark.
        """
        by_key = []
        for tests in self._tests_by_key:
            extractions = [Extraction(test) for test in tests]
            if self._bases.is_given_base_unnamed(tests):
                named_tests = [test for test in tests if test.named_base]
                extractions += [Extraction(test, uses_given_base=True) for test in named_tests]
            by_key.append(extractions)
        _extract_updates(matrices, list(chain(*by_key)), self._bases)
        return by_key

    def _run_test(
        self, extraction: Extraction, skip_reason: str | None, factors: AdapterFile | None = None
    ) -> Iterator[ReleaseResult]:
        """Yield the results of one extraction.

        With a file's factors and the user's base, a release's triggers run at most 5 times (160
        trials each) and its tag 6 times (28 each), which stays within MAX_TRIALS.
        """
        test = extraction.test
        if skip_reason:
            yield test.create_skipped_result(skip_reason)
        base_reason = None if extraction.is_base_bound else UNBOUND_BASE_REASON
        candidates = [(extraction.differences, base_reason), (extraction.projections, None)]
        if factors and extraction.differences:
            # PEFT runs the sum, and a mark can be split between its two terms.
            candidates.append((_add_factors(extraction, factors), base_reason))
        for updates, reason in candidates:
            if updates:
                suspect = Adapter(updates, skip_messages=[skip_reason] if skip_reason else [])
                result = self._detector.run_test(suspect, test, thorough=True)
                number = test.release.number
                yield ReleaseResult(release=number, result=result, lead_only_reason=reason)


def _add_factors(extraction: Extraction, factors: LazyAdapter) -> dict[str, LowRank]:
    updates = dict(extraction.differences)
    for name, aliases in find_shared_modules(extraction.test.modules, factors.layout).items():
        terms = list(factors.select_modules(aliases).updates.values())
        updates[name] = LowRank.sum([updates[name], *terms] if name in updates else terms)
    return updates


def _find_model_skip_reason(extraction: Extraction) -> str | None:
    absent_names = extraction.missing_modules
    if len(absent_names) == len(extraction.test.modules):
        return "it is a whole model with none of the key's modules"
    if extraction.shape_mismatches:
        return extraction.shape_mismatches[0]
    if absent_names and not extraction.skip_reason:
        return f"{len(absent_names)} of the key's modules are not in it, such as {absent_names[0]}"
    return extraction.skip_reason
