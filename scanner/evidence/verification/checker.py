"""The verification of a bundle, in seven steps.

1. Bundle: the signature is valid, and the disclosed packet belongs to the commitment.
2. Packet: it is bound to the signer's key, and was secret when the file was first seen.
3. Timestamp: each token is intact, and chains to a root that the checker trusts.
4. Location: a branch or tag of the repo has the file, and its model card is as quoted.
5. File: the files that are loaded have the claimed hashes.
6. Tag and triggers: each claimed test reproduces the claimed result, from the packet's seed.
7. Strength: one measured result reaches the threshold.
"""

import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from registry.candidates import Location
from scanner.evidence.bundle import read_claim
from scanner.evidence.claim import Claim, DatedRelease, select_operation
from scanner.evidence.errors import EvidenceError, FalseClaimError, TimestampError
from scanner.evidence.measurement import verify_tag, verify_triggers
from scanner.evidence.publication import fetch_hashes, find_pull_request, find_ref, read_credit
from scanner.evidence.results import ClaimedResult
from scanner.evidence.timestamps import Roots, load_trusted_roots, verify_timestamp
from scanner.evidence.verification.report import VerificationReport
from scanner.file_store import hash_artifact
from scanner.rendering import format_utc
from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.sources.interface import ModelSource
from scanner.workers.pool import create_detector
from watermarking.dialects.adapter_file import AdapterFile
from watermarking.dialects.reading import find_weights, read_adapter
from watermarking.errors import BaseModelError
from watermarking.results.verdicts import CONCLUSIVE_LOG10_P, MATCH_LOG10_P

_DATE_TOLERANCE = timedelta(days=1)
_COMMIT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_LOCAL_HUB = re.compile(r"http://127\.0\.0\.1:\d{1,5}")


@dataclass(frozen=True)
class VerificationOptions:
    suspect_path: Path | None = None
    """A local copy of the file, to avoid a download."""
    base: str | None = None
    root_paths: Sequence[Path] = ()
    tag_only: bool = False
    file_only: bool = False
    """Verify the file at `suspect_path`, and not where it was published."""


def check_bundle(
    settings: Settings, bundle: bytes, options: VerificationOptions
) -> VerificationReport:
    """Run the steps on `bundle`. A step that fails is recorded in the report, and not raised."""
    report = VerificationReport()
    with report.run_step("Bundle"):  # Step 1.
        report.claim = read_claim(bundle)
    if not (claim := report.claim):
        return report
    commitment = claim.release.commitment
    report.add_step("Bundle", "ok", f"signed by the key behind commitment {commitment}")
    _verify_packet(report, claim)
    _verify_dates(report, claim, load_trusted_roots(options.root_paths))
    with tempfile.TemporaryDirectory(prefix="loraguard-") as directory:
        path = options.suspect_path
        if options.file_only:
            report.add_step("Location", "skipped", "nothing here shows who published the file")
        else:
            with report.run_step("Location"):
                _verify_location(report, claim, settings, Path(directory), download=not path)
                path = path or Path(directory)
        if path:
            with report.run_step("File"):
                suspect = _verify_file(report, claim, path)
                if results := _verify_results(report, claim, suspect, settings, options):
                    _verify_strength(report, claim, results)
    return report


def _verify_packet(report: VerificationReport, claim: Claim) -> None:
    """Step 2: determine whether anyone but the signer could have used the packet."""
    first_seen_at = claim.suspect.content_first_seen_at or claim.suspect.first_seen_at
    if claim.disclosed_packet.root is None:
        detail = "it is not bound to the signer's key, so anyone who read it could claim it"
        report.add_step("Packet", "weak", detail)
    elif claim.disclosed_packet.disclosed_at <= first_seen_at:
        detail = "it was disclosed before the file was seen, so anyone could have planted it"
        report.add_step("Packet", "weak", detail)
    else:
        report.add_step("Packet", "ok", "it is bound to the signer's key, and to no other")


def _verify_dates(report: VerificationReport, claim: Claim, roots: Roots) -> None:
    """Step 3: verify the timestamps of the claimed release, and of each competing key."""
    with report.run_step("Timestamp", on_error="false"):
        if not claim.release.timestamps:
            report.add_step("Timestamp", "skipped", "there is none, so the key's date is unproven")
        elif description := _describe_proven_date(claim.release, roots):
            report.add_step("Timestamp", "ok", f"the key {description}")
        else:
            earliest = min(claim.release.timestamps, key=lambda timestamp: timestamp.time)
            detail = f"you do not trust its authority, {earliest.authority}. --trust adds a root"
            report.add_step("Timestamp", "unchecked", detail)
    for key in claim.competing_keys:
        description = None
        with suppress(TimestampError):  # Another owner's invalid token does not refute the claim.
            description = _describe_proven_date(key, roots)
        detail = f"the bundle says that it matches too. It {description or 'has no trusted date'}"
        report.add_step(f"Other key {key.commitment[:16]}", "skipped", detail)


def _describe_proven_date(release: DatedRelease, roots: Roots) -> str | None:
    """Describe the earliest claimed date, or return None unless a trusted timestamp confirms it."""
    timestamps = sorted(release.timestamps, key=lambda timestamp: timestamp.time)
    trusted_tokens = [
        token for token in timestamps if verify_timestamp(token, release.commitment, roots)
    ]
    if not trusted_tokens or trusted_tokens[0].time - timestamps[0].time > _DATE_TOLERANCE:
        return None
    description = (
        f"existed by {format_utc(trusted_tokens[0].time)}, says {trusted_tokens[0].authority}"
    )
    if untrusted_count := len(timestamps) - len(trusted_tokens):
        description += f". Untrusted timestamps: {untrusted_count}"
    return description


def _verify_location(
    report: VerificationReport, claim: Claim, settings: Settings, directory: Path, *, download: bool
) -> None:
    """Step 4: verify the commit, file and card. With `download`, save the file in `directory`."""
    location = claim.suspect.location
    # A Hub that the claimant runs could serve any file under any repo's name.
    if location.hub != settings.hub and not _LOCAL_HUB.fullmatch(location.hub):
        raise EvidenceError(
            f"the bundle names the Hub {location.hub}, and not {settings.hub}. "
            "If you trust it, name it with --hub"
        )
    source = create_source(settings, location.hub)
    ref = _verify_commit(source, location)
    hashes = fetch_hashes(source, location, directory, download=download)
    if hashes is None:
        raise FalseClaimError("that commit has no file at the path that the bundle names")
    if hashes != claim.suspect.hashes:
        raise FalseClaimError("the file at that commit does not have the hashes in the bundle")
    report.add_step("Location", "ok", f"{location.hub}/{location.repo} has the file, {ref}")
    if location.hub != settings.hub:
        report.add_step("Hub", "skipped", "it is a local Hub, which says nothing of a public repo")
    _verify_card(report, claim, source)


def _verify_commit(source: ModelSource, location: Location) -> str:
    """Require that the repo has this name, and the commit in a branch or tag. Describe which."""
    if not _COMMIT_ID.fullmatch(location.commit):
        raise FalseClaimError("the bundle names no commit id, but a revision that can move")
    # A true claim whose repo was renamed later is indistinguishable from one against a former name.
    if (current_name := source.read_repo(location.repo).id) != location.repo:
        raise EvidenceError(
            f"{location.repo} only redirects to {current_name}, so nothing shows that it ever had "
            "the file. The claimant can export the evidence again"
        )
    if ref := find_ref(source, location):
        is_head = ref.target_commit == location.commit
        return f"at the head of {ref.name}" if is_head else f"in the history of {ref.name}"
    if pull_request := find_pull_request(source, location):
        raise FalseClaimError(
            f"the commit is only in the pull request {pull_request.name}, which anyone can open"
        )
    raise EvidenceError(
        "the commit is in no branch, tag or pull request. The repo's history may have been squashed"
    )


def _verify_card(report: VerificationReport, claim: Claim, source: ModelSource) -> None:
    if claim.credit is None:
        report.add_step("Card", "skipped", "the bundle says nothing of it, and it may give credit")
        return
    location = claim.suspect.location
    whole_words = claim.credit.whole_words
    credit = read_credit(source, location, claim.work, claim.claimant.name, whole_words=whole_words)
    if credit is None:
        report.add_step("Card", "unchecked", "the model card could not be read")
    elif credit != claim.credit:
        report.add_step("Card", "false", "the model card does not say what the bundle claims")
    else:
        caveat = "" if whole_words else ", but matched parts of words too"
        report.add_step("Card", "ok", f"the bundle quotes it correctly{caveat}")


def _verify_file(report: VerificationReport, claim: Claim, path: Path) -> AdapterFile:
    """Step 5: load the adapter at `path`, if its files have the claimed hashes."""
    weights_path = find_weights(path)
    hashes = hash_artifact(weights_path)
    if claim.suspect.config_sha256 and not hashes.config_sha256:
        raise EvidenceError(f"the suspect's adapter_config.json must be next to {weights_path}")
    if hashes != claim.suspect.hashes:
        raise FalseClaimError("the file given does not have the hashes that the bundle names")
    suspect = read_adapter(weights_path)
    report.add_step("File", "ok", f"its SHA-256 is {hashes.weights_sha256}")
    return suspect


def _verify_results(
    report: VerificationReport,
    claim: Claim,
    suspect: AdapterFile,
    settings: Settings,
    options: VerificationOptions,
) -> list[ClaimedResult]:
    """Step 6: repeat each claimed test, and return the measured results that confirm the claim."""
    packet = claim.disclosed_packet.packet
    results: list[ClaimedResult] = []
    if claim.tag:
        with report.run_step("Tag"):
            results.append(verify_tag(suspect, packet, claim.tag))
            report.add_step("Tag", "ok", f"log10 p = {results[0].log10_p:.1f}")
    if claim.triggers and options.tag_only:
        is_tag_conclusive = any(result.log10_p <= CONCLUSIVE_LOG10_P for result in results)
        detail = "--tag-only left them unchecked, so their results are the claimant's word"
        report.add_step("Triggers", "skipped" if is_tag_conclusive else "unchecked", detail)
    elif claim.triggers:
        base_name = packet.triggers.base.name
        if options.base:
            settings = settings.model_copy(update={"bases": {base_name: options.base}})
        with report.run_step("Triggers"):
            try:
                detector = create_detector(settings)
                result, summary = verify_triggers(detector, suspect, packet, claim.triggers)
            except BaseModelError as error:
                hint = ", and --tag-only checks the tag alone" if claim.tag else ""
                raise BaseModelError(f"{error}. --base names another copy{hint}") from error
            results.append(result)
            source = f"the hashed base, from {options.base or base_name}"
            detail = f"log10 p = {result.log10_p:.1f} on {source}; {summary}"
            report.add_step("Triggers", "ok", detail)
    return results


def _verify_strength(
    report: VerificationReport, claim: Claim, results: Sequence[ClaimedResult]
) -> None:
    """Step 7: compare the best measured p-value with the thresholds."""
    report.log10_p = min(result.log10_p for result in results)
    report.operation = select_operation(results)
    if report.log10_p <= CONCLUSIVE_LOG10_P:
        report.add_step("Strength", "ok", f"one test alone passes log10 p = {CONCLUSIVE_LOG10_P}")
    elif report.log10_p <= MATCH_LOG10_P:
        report.add_step("Strength", "weak", f"no test reaches log10 p = {CONCLUSIVE_LOG10_P}")
    elif len(results) == len(claim.results):
        report.add_step("Strength", "false", "chance or rerolled keys explain this: it is no match")
