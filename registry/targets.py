"""What a scan searches for: the releases of keys, and works that were published unmarked."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property

from registry.vault import KeyOrFingerprint
from watermarking.adapters.coverage import (
    describe_dense_matrices,
    describe_prefixed_modules,
    describe_renamed_modules,
)
from watermarking.errors import SkipCode, SkipReason, get_skip_reason
from watermarking.keys.fingerprint import Fingerprint
from watermarking.keys.key import Key, Release
from watermarking.keys.packets import Packet
from watermarking.keys.parts import BaseIdentity, TriggerPart
from watermarking.module_names import find_shared_modules
from watermarking.records import EPOCH, Layout, TestName

TestPlan = dict[TestName, SkipReason | None]
"""Tests to queue. One with a reason cannot run, and is recorded as skipped without a download."""


class ScanTarget(ABC):
    """One row of the `releases` table, identified by `key_id` and `number`."""

    key_id: str
    number: int
    commitment: str
    created_at: datetime
    weight_test: TestName
    weight_target: Sequence[Packet] | Fingerprint
    """The input of `weight_test`."""
    tested_modules: dict[TestName, Layout]
    key_modules: Layout
    """The modules of all targets that have this `key_id`."""
    trigger_part: TriggerPart | None = None
    trigger_packets: Sequence[Packet] = ()

    @abstractmethod
    def select_tests(self, layout: Layout) -> list[TestName]:
        """Select the tests that can run on an adapter with `layout`."""

    @property
    def earliest_copy_time(self) -> datetime:
        """Files seen earlier are not tested. By default all are, as possible sources."""
        return EPOCH

    @property
    def base(self) -> BaseIdentity:
        """The base model of a target that has triggers."""
        return self.trigger_packets[0].triggers.base

    @cached_property
    def base_id(self) -> tuple[str, str]:
        return self.base.name, self.base.fingerprint

    def plan_tests(self, layout: Layout, whole_matrices: Layout) -> TestPlan:
        """Plan the tests that fit `layout`, or else those whose modules it has in another form."""
        try:
            if tests := self.select_tests(layout):
                return dict.fromkeys(tests)
            return {
                test: SkipReason(SkipCode.PARTLY_APPLIED, message)
                for test, modules in self.tested_modules.items()
                if (
                    message := describe_dense_matrices(modules, whole_matrices)
                    or describe_prefixed_modules(modules, layout, self.key_modules)
                )
            }
        except Exception as error:  # One layout must not block the queue for every other file.
            return dict.fromkeys(self.tested_modules, get_skip_reason(error))

    def find_partial_reason(
        self, test: TestName, layout: Layout, whole_matrices: Layout
    ) -> SkipReason | None:
        """Return why a completed `test` cannot clear an adapter with these modules, or None."""
        modules = self.tested_modules.get(test, {})
        message = describe_dense_matrices(modules, whole_matrices) or describe_renamed_modules(
            modules, layout, self.key_modules
        )
        return SkipReason(SkipCode.PARTLY_APPLIED, message) if message else None


class ReleaseTarget(ScanTarget):
    """A release of a key, which is detected by its tag, its triggers, or both."""

    weight_test = "tag"

    def __init__(self, key: Key, release: Release, key_modules: Layout) -> None:
        self._release = release
        self.key_id = key.id
        self.number = release.number
        self.commitment = release.commitment
        self.created_at = release.created_at
        self.weight_target = self.trigger_packets = key.derive_packets(release)
        self.trigger_part = release.triggers
        self.tested_modules = {"tag": release.tag.modules} if release.tag else {}
        if release.triggers:
            self.tested_modules["triggers"] = release.triggers.modules
        self.key_modules = key_modules

    @property
    def earliest_copy_time(self) -> datetime:
        return self._release.earliest_copy_time

    def select_tests(self, layout: Layout) -> list[TestName]:
        return self._release.select_tests(layout)


class UnmarkedTarget(ScanTarget):
    """An unmarked work, which is detected by similarity to its fingerprint."""

    number = 1
    weight_test = "similarity"

    def __init__(self, fingerprint: Fingerprint) -> None:
        self.weight_target = fingerprint
        self.key_id = fingerprint.id
        self.commitment = fingerprint.commitment
        self.created_at = fingerprint.created_at
        self.key_modules = fingerprint.modules
        self.tested_modules = {"similarity": fingerprint.modules}

    def select_tests(self, layout: Layout) -> list[TestName]:
        return ["similarity"] if find_shared_modules(self.key_modules, layout) else []


def list_targets(key: KeyOrFingerprint) -> list[ScanTarget]:
    """List the targets of a key or a fingerprint, in the order of their numbers."""
    if isinstance(key, Fingerprint):
        return [UnmarkedTarget(key)]
    key_modules: Layout = {}
    for release in key.releases:
        for part in (release.tag, release.triggers):
            key_modules |= part.modules if part else {}
    return [ReleaseTarget(key, release, key_modules) for release in key.releases]
