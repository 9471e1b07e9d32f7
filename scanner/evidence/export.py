"""Exporting a match as evidence, which discloses one packet permanently."""

import shutil
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from registry.candidates import ContentRecord
from registry.matches import Match
from registry.registry import Registry
from scanner.evidence import planning
from scanner.evidence.bundle import BUNDLE_FILE, read_claim, sign_claim
from scanner.evidence.claim import Claim, Claimant, ClaimedFile, ClaimedRelease, DisclosedPacket
from scanner.evidence.competing_keys import get_release_dates, list_competing_keys
from scanner.evidence.errors import ExportRejectedError, FalseClaimError
from scanner.evidence.measurement import load_trigger_module, observe_tag
from scanner.evidence.pages import PAGE_FILE, SUSPECT_DIRECTORY, render_notices, render_page
from scanner.evidence.publication import Publication, find_publication, read_credit
from scanner.file_store import FileStore
from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.text import escape_control_characters
from scanner.workers.pool import create_detector
from watermarking.adapters.adapter import LazyAdapter
from watermarking.dialects.peft.names import CONFIG_FILE, WEIGHT_FILES
from watermarking.dialects.reading import read_adapter
from watermarking.errors import BaseModelError
from watermarking.files import stage_directory
from watermarking.keys import protocol
from watermarking.keys.copies import strip_local_path
from watermarking.keys.key import Key, Release
from watermarking.keys.packets import Packet
from watermarking.results.trials import DetectionResult
from watermarking.results.verdicts import LEAD_LOG10_P, MATCH_LOG10_P
from watermarking.weights.screening import run_weight_tests


@dataclass(frozen=True)
class ExportResult:
    claim: Claim
    undisclosed_packet_count: int
    notes: list[str]
    """Sentences for the owner on what the evidence omits, and on what to do next."""


def export_evidence(
    settings: Settings,
    match_id: int,
    output_path: Path,
    options: planning.ExportOptions,
    *,
    with_suspect: bool = False,
) -> ExportResult:
    """Retest a match, and write its bundle, page and notices to the directory `output_path`."""
    with settings.open_registry() as registry, stage_directory(output_path) as staging_path:
        export = _Export(settings, registry, registry.matches.get_match(match_id), options)
        if with_suspect:
            shutil.copytree(export.suspect_directory, staging_path / SUSPECT_DIRECTORY)
        bundle = sign_claim(export.build_claim(), export.key)
        (staging_path / BUNDLE_FILE).write_bytes(bundle)
        claim = read_claim(bundle)  # The page must show exactly what was signed.
        for name, text in {PAGE_FILE: render_page(claim), **render_notices(claim)}.items():
            (staging_path / name).write_text(text, encoding="utf-8")
        disclosed_count = len(registry.keys.get_disclosures(claim.release.commitment))

    notes = export.notes
    if disclosed_count == protocol.PACKET_COUNT:
        notes.append(
            "Files seen from now on cannot be tested against this release. Mark a new one."
        )
    if claim.supports_notice:
        notes.append("Beside the page are draft notices for you to complete. Nothing was sent.")
    elif claim.is_conclusive:
        notes.append("No notice was drafted, because the file is not known to be online.")
    return ExportResult(claim, protocol.PACKET_COUNT - disclosed_count, notes)


def build_disclosed_packet(
    key: Key, release: Release, packet: Packet, disclosed_at: datetime, *, with_carriers: bool
) -> DisclosedPacket:
    """Build the public form of `packet`. Without `with_carriers`, it has only their binding."""
    withheld_binding = release.withheld_tag[packet.index] if release.withheld_tag else None
    binding = packet.tag.binding if packet.tag else withheld_binding
    return DisclosedPacket(
        index=packet.index,
        seed=packet.seed.hex(),
        root=key.derive_packet_root(release, packet.index).hex() if release.bound else None,
        triggers=packet.trigger_part and strip_local_path(packet.triggers),
        tag=strip_local_path(packet.tag) if packet.tag and with_carriers else binding,
        disclosed_at=disclosed_at,
    )


class _Export:
    """Builds the claim for one match. Every rejection precedes the record of the disclosure."""

    def __init__(
        self, settings: Settings, registry: Registry, match: Match, options: planning.ExportOptions
    ) -> None:
        self._registry = registry
        self._match = match
        self._options = options
        self._source = create_source(settings, match.location.hub)
        self._detector = create_detector(settings)
        self.key = planning.load_match_key(registry, match)
        store = FileStore(settings.files_directory)
        self.suspect_directory = store.get_directory(match.content_hash)
        self._record = self._get_content_record(store)
        self.notes: list[str] = []

    def build_claim(self) -> Claim:
        """Retest the stored file, select a packet, and record its disclosure."""
        registry = self._registry
        match = self._match
        key = self.key
        publication = self._confirm_publication()
        plan = planning.plan_export(registry, match, key, self._options.triggers_only)
        release = key.releases[plan.release_number - 1]
        packets = key.derive_packets(release)
        suspect = read_adapter(self.suspect_directory)
        eligible = registry.keys.get_secret_packets(release.commitment, self._record.first_seen_at)
        results = self._retest_suspect(suspect, [packets[index] for index in sorted(eligible)])
        trigger_result, tag_result = results
        disclosed = registry.keys.get_disclosures(release.commitment)
        if not plan.is_new:  # The owner has been told that no new packet would be disclosed.
            eligible = eligible.intersection(disclosed)
        index = planning.select_packet(results, eligible, disclosed, self._options.inconclusive)
        packet = packets[index]
        triggers = tag = None
        if trigger_result.compute_log10_p([index]) <= LEAD_LOG10_P:
            model = self._detector.load_base(packet.triggers.base)
            releases = [other for other in key.releases if other.triggers]
            key_packets = list(chain.from_iterable(map(key.derive_packets, releases)))
            triggers = load_trigger_module(packet).observe_triggers(
                model, suspect, packet, trigger_result, key_packets
            )
        if tag_result.compute_log10_p([index]) <= LEAD_LOG10_P:
            tag = observe_tag(suspect, packet, tag_result)
        try:
            for result in filter(None, (triggers, tag)):
                result.validate_decoys()
        except FalseClaimError as error:
            raise ExportRejectedError(str(error)) from error

        work = registry.works.get_work(key.id)
        credit = read_credit(self._source, publication.location, work, match.owner)
        claimed_release = ClaimedRelease(
            **dict(get_release_dates(registry, key.id, release.number)),
            number=release.number,
            packet_hashes=tuple(release_packet.hash for release_packet in packets),
        )
        competing_keys = list_competing_keys(registry, match)
        skip_message = trigger_result.skip_message or tag_result.skip_message
        claimed_file = self._build_claimed_file(publication, len(suspect.ignored), skip_message)
        # Recorded before any file is written: a disclosed packet must never count as secret.
        # An invalid claim rolls the record back, since nothing was disclosed.
        with registry.open_transaction():
            disclosed = registry.keys.get_disclosures(release.commitment)
            planning.require_consent(release, index, disclosed, self._options)
            disclosed_at = registry.keys.record_disclosure(release.commitment, index)
            return Claim(
                created_at=datetime.now(UTC),
                claimant=Claimant(name=match.owner, public_key=key.public_key),
                work=work,
                release=claimed_release,
                disclosed_packet=build_disclosed_packet(
                    key, release, packet, disclosed_at, with_carriers=bool(tag)
                ),
                suspect=claimed_file,
                credit=credit,
                competing_keys=competing_keys,
                triggers=triggers,
                tag=tag,
            )

    def _get_content_record(self, store: FileStore) -> ContentRecord:
        """Return the record of the matched content, if the stored copy still has its hashes."""
        record = self._registry.candidates.get_content(self._match.content_hash)
        if record and store.verify_content(record.hashes):
            return record
        location = self._match.location
        safetensors_name, pickle_name = WEIGHT_FILES
        name = pickle_name if location.path.endswith(".bin") else safetensors_name
        raise ExportRejectedError(
            f"the stored copy in {self.suspect_directory} is missing or has changed: get "
            f"{location.path} from {location.repo} at {location.commit}, and save it there as "
            f"{name}, with its {CONFIG_FILE} if it has one"
        )

    def _confirm_publication(self) -> Publication:
        """Look up the file on its host. Raise ExportRejectedError if it must not be reported."""
        location = self._match.location
        # An uploader can erase history, so the newest commit with the file is the safest to cite.
        for candidate in self._registry.candidates.list_by_content(self._match.content_hash):
            if candidate.location == replace(location, commit=candidate.location.commit):
                location = candidate.location
        publication = find_publication(self._source, location, self._record.hashes)
        # The repo may have been renamed since the scan.
        planning.reject_allowed_repo(self._registry, self._match, publication.location.repo)
        if publication.availability != "current":
            if not self._options.removed:
                subject = f"{location.repo} still publishes {location.path}"
                reason = f"cannot confirm that {subject}: {publication.reason}"
                raise ExportRejectedError(reason, override="--removed")
            self.notes.append(f"Warning: {publication.reason}.")
        return publication

    def _retest_suspect(self, suspect: LazyAdapter, packets: list[Packet]) -> list[DetectionResult]:
        """Return the full trigger and tag results. A test that does not run has no trials."""
        trigger_result = tag_result = DetectionResult()
        if packets[0].tag and not self._options.triggers_only:
            (tag_result,) = run_weight_tests(suspect, [packets])
        if packets[0].trigger_part:
            try:
                trigger_result = self._detector.test_triggers(suspect, packets, thorough=True)
            except BaseModelError as error:
                if tag_result.compute_log10_p() > MATCH_LOG10_P:
                    raise
                self.notes.append(f"The evidence rests on the tag alone: {error}.")
        return [trigger_result, tag_result]

    def _build_claimed_file(
        self, publication: Publication, ignored_tensor_count: int, skip_message: str | None
    ) -> ClaimedFile:
        match = self._match
        seen_at = self._registry.candidates.get_first_seen_at(match.location, match.content_hash)
        return ClaimedFile(
            hub=publication.location.hub,
            repo=publication.location.repo,
            commit=publication.location.commit,
            path=publication.location.path,
            weights_sha256=self._record.hashes.weights_sha256,
            config_sha256=self._record.hashes.config_sha256,
            first_seen_at=seen_at or match.detected_at,
            content_first_seen_at=self._record.first_seen_at,
            availability=publication.availability,
            ignored_tensor_count=ignored_tensor_count,
            skip_message=skip_message and escape_control_characters(skip_message),
        )
