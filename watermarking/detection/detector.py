"""The entry point for testing a suspect under a key."""

from collections.abc import Mapping, Sequence
from itertools import chain, starmap
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from huggingface_hub import HfApi

from watermarking.adapters.adapter import LazyAdapter
from watermarking.adapters.coverage import describe_dense_matrices, describe_renamed_modules
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.errors import BaseModelError
from watermarking.keys.key import Key, Release
from watermarking.keys.packets import Packet
from watermarking.keys.parts import BaseIdentity
from watermarking.models.cache import BaseModelCache
from watermarking.models.runtime import BasePolicy, Runtime
from watermarking.module_names import find_shared_modules
from watermarking.records import Layout
from watermarking.results import verdicts
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import Finding, ReleaseResult
from watermarking.triggers.requests import TriggerTestRequest
from watermarking.weights.screening import run_weight_tests

if TYPE_CHECKING:
    from watermarking.models.loading import Model
    from watermarking.triggers.methods import TriggerMethod

KeyTest = Literal["triggers", "tag"]
SecretPackets = Mapping[int, frozenset[int]]
"""The indices of the undisclosed packets, by release number. An absent release has all of them."""


class ReleaseTest(NamedTuple):
    """One test of one release, with the modules that it marks."""

    kind: KeyTest
    release: Release
    packets: list[Packet]
    modules: Layout

    @property
    def bound_base(self) -> BaseIdentity | None:
        """The base that was hashed in before this test's signs or targets were drawn."""
        return self.release.tag_base if self.kind == "tag" else self.packets[0].triggers.base

    @property
    def named_base(self) -> BaseIdentity | None:
        """The bound base, or else the base of the release's triggers."""
        triggers = self.release.triggers
        return self.bound_base or (triggers.base if triggers else None)

    def create_skipped_result(self, skip_reason: str) -> ReleaseResult:
        """Create a result with no trials, which prevents a `no_match` verdict."""
        result = DetectionResult(test=self.kind, skip_message=skip_reason)
        return ReleaseResult(release=self.release.number, result=result)

    def list_whole_matrix_skips(self, whole_matrices: Layout) -> list[ReleaseResult]:
        """Return a skipped result if a marked module may be among the untested `whole_matrices`."""
        skip_reason = describe_dense_matrices(self.modules, whole_matrices)
        return [self.create_skipped_result(skip_reason)] if skip_reason else []


class Detector:
    """Runs the tag and trigger tests, and caches base models between suspects."""

    def __init__(
        self,
        runtime: Runtime | None = None,
        api: HfApi | None = None,
        policy: BasePolicy | None = None,
    ) -> None:
        self.bases = BaseModelCache(runtime or Runtime(), api or HfApi(), policy or BasePolicy())

    def examine(
        self,
        suspect: LazyAdapter,
        key: Key,
        secret_packets: SecretPackets | None = None,
        only: KeyTest | None = None,
        *,
        thorough: bool = True,
    ) -> Finding:
        """Return the verdict over all releases."""
        tests = list_tests(key, only)
        (results,) = self.run_tests(suspect, [tests], thorough)
        if isinstance(suspect, AdapterFile):
            for test in tests:
                results += test.list_whole_matrix_skips(suspect.dense_matrices)
        return compute_key_verdict(results, secret_packets or {}, only)

    def run_tests(
        self, suspect: LazyAdapter, tests_by_key: Sequence[Sequence[ReleaseTest]], thorough: bool
    ) -> list[list[ReleaseResult]]:
        """Return the results under each key. All tags share one pass over `suspect`."""
        selections = [_select_tests(tests, suspect.layout) for tests in tests_by_key]
        tags = [test.packets for test, _ in chain(*selections) if test.kind == "tag"]
        tag_results = iter(run_weight_tests(suspect, tags))

        def run_test(test: ReleaseTest, skip_reason: str | None) -> ReleaseResult:
            is_tag = test.kind == "tag"
            result = next(tag_results) if is_tag else self.run_test(suspect, test, thorough)
            result = result.model_copy(update={"skip_message": skip_reason or result.skip_message})
            return ReleaseResult(release=test.release.number, result=result)

        return [list(starmap(run_test, selection)) for selection in selections]

    def run_test(self, suspect: LazyAdapter, test: ReleaseTest, thorough: bool) -> DetectionResult:
        """Run one test of either kind. An unavailable base gives a skipped result."""
        if test.kind == "tag":
            return run_weight_tests(suspect, [test.packets])[0]
        try:
            return self.test_triggers(suspect, test.packets, thorough=thorough)
        except BaseModelError as error:
            return DetectionResult(skip_message=str(error))

    def test_triggers(
        self, suspect: LazyAdapter, packets: Sequence[Packet], *, thorough: bool = False
    ) -> DetectionResult:
        """Run the trigger test of `packets`. Raise BaseModelError if their base is unavailable."""
        method = self._load_method(packets[0].triggers.base)
        return method.run_test(suspect, packets, thorough=thorough)

    def run_requests(
        self, base: BaseIdentity, requests: Sequence[TriggerTestRequest]
    ) -> list[DetectionResult]:
        """Run many trigger tests on one base, screening them in shared batches."""
        return self._load_method(base).run_requests(requests)

    def load_base(self, base: BaseIdentity) -> "Model":
        """Return the cached model of `base`, loading it if necessary."""
        return self.bases.get_model(base)

    def _load_method(self, base: BaseIdentity) -> "TriggerMethod":
        # This imports transformers, which a tag test does not need.
        from watermarking.triggers.methods import select_trigger_method

        return select_trigger_method(self.load_base(base))


def list_tests(key: Key, only: KeyTest | None = None) -> list[ReleaseTest]:
    """Return the trigger tests and then the tag tests of every release of `key`."""
    return [
        ReleaseTest(kind, release, key.derive_packets(release), part.modules)
        for kind in get_args(KeyTest)
        for release in key.releases
        if only in (None, kind) and (part := release.tag if kind == "tag" else release.triggers)
    ]


def compute_key_verdict(
    results: Sequence[ReleaseResult], secret_packets: SecretPackets, only: KeyTest | None = None
) -> Finding:
    """Return the verdict on one key's `results`."""
    if not results:
        return verdicts.create_untested_finding(f"the key has no {only or 'triggers or tag'}")
    restricted = []
    for result in results:
        packets = secret_packets.get(result.release, result.secret_packets)
        restricted.append(result.model_copy(update={"secret_packets": packets}))
    return verdicts.compute_verdict(restricted)


def _select_tests(
    tests: Sequence[ReleaseTest], layout: Layout
) -> list[tuple[ReleaseTest, str | None]]:
    """Return the tests to run on `layout`, each with a skip reason if modules may be renamed.

    A release for other modules is omitted, unless that leaves no test to report a reason.
    """
    shared_modules = [find_shared_modules(test.modules, layout) for test in tests]
    aliases = {name for modules in shared_modules for name in chain(*modules.values())}
    recognized = {name: shape for name, shape in layout.items() if name in aliases}
    selected = []
    for test, modules in zip(tests, shared_modules, strict=True):
        skip_reason = describe_renamed_modules(test.modules, layout, recognized)
        is_runnable = test.kind == "triggers" and test.release.select_tests(layout)
        if skip_reason or is_runnable or modules:
            selected.append((test, skip_reason))
    return selected or [(test, None) for test in tests]
