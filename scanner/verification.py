"""The `verify` use case: testing suspects that a user names, outside any scan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from scanner.file_store import hash_artifact
from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.sources.huggingface.client import create_base_client
from scanner.sources.interface import SourceError
from scanner.suspects.images import examine_images, list_release_image_probes
from scanner.suspects.resolver import resolve_name
from scanner.workers.pool import create_detector
from watermarking.detection.bases import BaseLocator
from watermarking.detection.detector import KeyTest
from watermarking.detection.suspects import SecretPackets, SuspectVerifier
from watermarking.errors import BaseModelError, KeyFileError
from watermarking.keys.key import Key
from watermarking.keys.protocol import ALL_PACKETS
from watermarking.models.basefiles import find_pinned_base
from watermarking.results.verdicts import Finding, create_untested_finding

if TYPE_CHECKING:
    from scanner.suspects.endpoint_client import EndpointResult


def verify_suspects(
    settings: Settings,
    suspects: Sequence[str],
    keys: Sequence[Key],
    only: KeyTest | None = None,
    base: str | None = None,
) -> Iterator[tuple[str, list[Finding]]]:
    """Yield a label and one finding per key, for each file in `suspects` that may contain weights.

    `base` is another location of a release's base, or the base of a release that names none.
    """
    source = create_source(settings)
    bases = BaseLocator(create_base_client(settings), settings.base_policy, base)
    get_secret_packets = partial(_read_secret_packets, settings)
    verifier = SuspectVerifier(create_detector(settings), bases, keys, only, get_secret_packets)
    for name in suspects:
        try:
            files = resolve_name(source, name)
        except SourceError as error:
            yield name, [create_untested_finding(str(error))] * len(keys)
        else:
            yield from verifier.verify_files(files)


def verify_images(
    settings: Settings, directories: Sequence[str], keys: Sequence[Key]
) -> Iterator[tuple[str, list[Finding]]]:
    """Yield every directory with one finding per key, for the generated images in it."""
    untested_findings = _check_keys(keys, list_release_image_probes)
    for directory in directories:
        findings = [
            untested or examine_images(Path(directory), key, _read_secret_packets(settings, key))
            for key, untested in zip(keys, untested_findings, strict=True)
        ]
        yield directory, findings


def verify_endpoint(
    settings: Settings,
    url: str,
    keys: Sequence[Key],
    model: str | None = None,
    max_queries: int = 32,
    release_number: int | None = None,
) -> Iterator["EndpointResult"]:
    """Yield one result per key. `max_queries` and `release_number` apply to every key."""
    from scanner.suspects import endpoint_client  # It imports transformers, which takes seconds.

    select_release = partial(endpoint_client.select_text_release, number=release_number)
    for key, untested in zip(keys, _check_keys(keys, select_release), strict=True):
        if untested:
            yield endpoint_client.EndpointResult(untested)
            continue
        release = select_release(key)
        packets = _read_secret_packets(settings, key).get(release.number, ALL_PACKETS)
        client = endpoint_client.EndpointClient(settings, url, model)
        yield client.examine_release(key, release, max_queries, packets)


def relocate_trigger_bases(settings: Settings, keys: Sequence[Key], base: str | None) -> Settings:
    """Return `settings` with `base` as the location of the triggers' base whose files it has.

    If the keys have one base, it is checked when it is loaded, which avoids hashing it twice.
    """
    if base is None or Path(base).is_file():  # One file has no tokenizer to run triggers with.
        return settings
    releases = [release for key in keys for release in key.releases]
    identities = [release.triggers.base for release in releases if release.triggers]
    distinct_bases = {(identity.name, identity.fingerprint): identity for identity in identities}
    bases = dict(settings.bases)
    for identity in distinct_bases.values():
        with suppress(BaseModelError):
            if len(distinct_bases) > 1 or len(identities) < len(releases):
                find_pinned_base(identity, create_base_client(settings), base)
            bases[identity.name] = base
    return settings.model_copy(update={"bases": bases})


def _check_keys(keys: Sequence[Key], check_key: Callable[[Key], object]) -> list[Finding | None]:
    """Return an untested finding for every key that `check_key` rejects. Raise if all fail."""
    errors = {}
    for index, key in enumerate(keys):
        try:
            check_key(key)
        except KeyFileError as error:
            errors[index] = error
    if len(errors) == len(keys):
        raise errors[0]
    findings = {index: create_untested_finding(str(error)) for index, error in errors.items()}
    return [findings.get(index) for index in range(len(keys))]


def _read_secret_packets(
    settings: Settings, key: Key, weights_path: Path | None = None
) -> SecretPackets:
    """Read which packets were secret when a scan first fetched `weights_path`, or else are now.

    Anyone can embed a disclosed packet in a file that was not fetched before the disclosure.
    """
    if not settings.database_path.exists():
        return {}
    with settings.open_registry() as registry:
        if not any(registry.keys.get_disclosures(release.commitment) for release in key.releases):
            return {}
        record = weights_path and registry.candidates.get_content(hash_artifact(weights_path).hash)
        first_seen_at = record.first_seen_at if record else None
        return {
            release.number: registry.keys.get_secret_packets(release.commitment, first_seen_at)
            for release in key.releases
        }
