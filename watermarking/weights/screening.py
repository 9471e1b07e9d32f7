"""The tests that read only weights, on an entire suspect or on a sample of its modules."""

import hmac
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat, zip_longest
from statistics import NormalDist

from watermarking.adapters.adapter import LazyAdapter
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import AdapterError
from watermarking.keys.fingerprint import Fingerprint
from watermarking.keys.packets import Packet
from watermarking.module_names import find_shared_modules
from watermarking.records import Layout, TestName
from watermarking.results.trials import DetectionResult, SignTrial
from watermarking.results.verdicts import MIN_LEAD_SIMILARITY
from watermarking.weights.similarity import run_similarity_tests
from watermarking.weights.tag.scoring import run_tag_tests

WeightTarget = Sequence[Packet] | Fingerprint
"""A release's tag, or an unmarked adapter."""

SAMPLE_SIZES = range(6, 33)
"""Modules per key layout. Fewer would miss merges, and every module costs a request."""
_FALSE_POSITIVE_RATE = 0.002
"""The fraction of unmarked files whose sample is significant under any of the keys."""
_MAX_Z_THRESHOLD = 4.2
"""Beyond 50 keys more is downloaded, so that other keys cannot mask an owner's copy."""


def run_weight_tests(
    suspect: LazyAdapter, targets: Sequence[WeightTarget], sample: Collection[str] | None = None
) -> list[DetectionResult]:
    """Test `suspect` against all `targets`, and return the results in the same order."""
    releases = [target for target in targets if not isinstance(target, Fingerprint)]
    fingerprints = [target for target in targets if isinstance(target, Fingerprint)]
    tags = _run_or_skip("tag", lambda: run_tag_tests(suspect, releases, sample))
    similarities = _run_or_skip(
        "similarity", lambda: run_similarity_tests(suspect, fingerprints, sample)
    )
    return [next(similarities if isinstance(target, Fingerprint) else tags) for target in targets]


def _run_or_skip(
    test: TestName, run_tests: Callable[[], list[DetectionResult]]
) -> Iterator[DetectionResult]:
    try:
        return iter(run_tests())
    except AdapterError as error:
        return repeat(DetectionResult(test=test, skip_message=str(error)))


def select_sample(
    file: AdapterFile, layouts: Sequence[Layout], secret: bytes, budget: int
) -> list[str] | None:
    """Select modules for all `layouts` within `budget` bytes, or return None if too few fit.

    They are taken in an order that only the holder of `secret` knows, so a thief cannot strip
    only those. It does not depend on the keys, so all keys of one layout share a sample.
    """
    queues = []
    for layout in {frozenset(layout.items()): layout for layout in layouts}.values():
        aliases = [tuple(names) for names in find_shared_modules(layout, file.layout).values()]
        aliases.sort(key=lambda names: hmac.digest(secret, ascii(names).encode(), "sha256"))
        # Otherwise an attacker could make the real modules too large to select, and decoys small.
        if 2 * max(map(file.count_stored_bytes, aliases), default=0) > budget:
            return None
        queues.append(aliases[: SAMPLE_SIZES[-1]])
    selected: dict[tuple[str, ...], None] = {}
    for names in dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*queues)))):
        if (budget := budget - file.count_stored_bytes(names)) < 0:
            break
        selected[names] = None
    if any(len(selected.keys() & queue) < min(len(queue), SAMPLE_SIZES[0]) for queue in queues):
        return None
    return [name for names in selected for name in names]


def needs_full_test(results: Sequence[DetectionResult]) -> bool:
    """Return whether the `results` of a sample require a test of the entire file."""
    scores: list[float] = []
    for result in results:
        z_scores = [trial.compute_z() for trial in result.trials if isinstance(trial, SignTrial)]
        # A sample's bytes were never hashed, so zero or non-finite values in them prove nothing.
        if result.skip_message or (z_scores and not any(z_scores)):
            return True
        scores += filter(None, z_scores)
    threshold = -NormalDist().inv_cdf(_FALSE_POSITIVE_RATE / max(len(scores), 1))
    if max(scores, default=0) >= min(threshold, _MAX_Z_THRESHOLD):
        return True
    return any(abs(result.similarity or 0) >= MIN_LEAD_SIMILARITY / 2 for result in results)
