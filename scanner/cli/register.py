"""The commands for key files: `register`, `withhold` and `stamp`."""

import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from registry.vault import KeyOrFingerprint
from registry.works import Work
from scanner.cli.options import UsageError
from scanner.cli.output import ExitCode, print_lines
from scanner.evidence.errors import TimestampError
from scanner.evidence.planning import list_registration_disclosures
from scanner.settings import Settings, load_settings
from watermarking.errors import format_error
from watermarking.files import require_unused_path
from watermarking.keys.copies import add_timestamp, strip_carriers, strip_local_paths
from watermarking.keys.key import Key
from watermarking.keys.keyfile import load_key, save_key
from watermarking.models.locations import is_hub_id

if TYPE_CHECKING:
    from scanner.portal.registration import PortalClient

_DEFAULT_AUTHORITY = "http://timestamp.digicert.com"
"""It does not serve HTTPS. The token is signed, and must chain to a pinned root."""
_FALLBACK_AUTHORITY = "http://ts.ssl.com"


def register_target(
    key: Annotated[Path | None, Argument(help="The owner's key file.")] = None,
    owner: Annotated[
        str | None, Option(metavar="NAME", help="The owner's name, as shown in evidence.")
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Register with this portal, using LORAGUARD_TOKEN.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="ACCOUNT_OR_REPO", help="Send no alert for its matches. Repeatable."),
    ] = None,
    triggers_only: Annotated[
        bool, Option("--triggers-only", help="Withhold the tag, which contains weights.")
    ] = False,
    title: Annotated[str | None, Option(help="The work's title.")] = None,
    url: Annotated[str | None, Option(help="The URL of the published work.")] = None,
    licence: Annotated[str | None, Option(help="The work's license.")] = None,
    parent: Annotated[
        list[str] | None, Option(help="A work that it derives from. Repeatable.")
    ] = None,
    unmarked: Annotated[
        str | None, Option(metavar="ADAPTER", help="Instead of a key: a file, directory or Hub id.")
    ] = None,
    derived_from: Annotated[
        list[str] | None,
        Option(metavar="ADAPTER", help="A parent of the unmarked adapter. Repeatable."),
    ] = None,
    published: Annotated[
        datetime | None,
        Option(formats=["%Y-%m-%d"], help="The unmarked adapter's publication date."),
    ] = None,
) -> None:
    """Register a key (again after every release), or an unmarked adapter, as a scan target."""
    settings = load_settings()
    if bool(key) == bool(unmarked):
        raise UsageError("name either a KEY or an --unmarked adapter")
    if key and (derived_from or published):
        raise UsageError("--derived-from and --published require --unmarked")
    if unmarked and triggers_only:
        raise UsageError("an unmarked adapter has no triggers")
    work = _parse_work(title=title, url=url, licence=licence, parents=parent)
    client = _create_client(settings, server) if server else None
    owner = _resolve_owner(client, owner)
    allow_list = allow or []
    targets: Sequence[KeyOrFingerprint]
    if key:
        targets = [strip_carriers(load_key(key)) if triggers_only else load_key(key)]
    else:
        from scanner.suspects.resolver import compute_fingerprints

        name = str(unmarked)
        published_at = published and published.replace(tzinfo=UTC)
        targets = compute_fingerprints(settings, name, owner, derived_from or [], published_at)
        allow_list += filter(is_hub_id, [name])
    destination = client.url if client else settings.home
    disclosures = (f"  - {item}" for item in list_registration_disclosures(targets[0]))
    print_lines(f"The registry in {destination} receives:", *disclosures)
    if client:
        for target in targets:
            client.register_key(target, allow_list, work)
    else:
        with settings.open_registry() as registry, registry.open_transaction():
            for target in targets:
                registry.keys.register_key(target, owner, allow_list, work)
    for target in targets:
        _print_registration(target, f"{owner} in {destination}")


def withhold_carriers(
    key: Annotated[Path, Argument(help="The owner's key file, which is not modified.")],
    output_path: Annotated[Path, Option("--out", help="A new key file.")],
) -> None:
    """Copy a key without its tag's carriers, so that uploading it discloses no weights."""
    require_unused_path(output_path)
    save_key(strip_local_paths(strip_carriers(load_key(key))), output_path)
    print_lines(f"Wrote {output_path}. It contains the key's secret, but no adapter weights.")


def stamp_key(
    key: Annotated[Path, Argument(help="The key file to add the timestamps to.")],
    authority: Annotated[
        str, Option(metavar="URL", help="An RFC 3161 timestamp service.")
    ] = _DEFAULT_AUTHORITY,
    trust: Annotated[
        list[Path] | None,
        Option(metavar="PEM", help="Trust this root, which `check` needs too. Repeatable."),
    ] = None,
    restamp: Annotated[
        bool, Option("--again", help="Also stamp releases that already have a timestamp.")
    ] = False,
) -> None:
    """Request a timestamp for each release's commitment. Do this before you publish."""
    from scanner.evidence.timestamps import load_trusted_roots, request_timestamp, verify_timestamp
    from scanner.rendering import format_utc

    roots = load_trusted_roots(trust or ())
    releases = [release for release in load_key(key).releases if restamp or not release.timestamps]
    if not releases:
        print_lines("Every release has a timestamp. --again adds another.")
        return
    for release in releases:
        try:
            timestamp = request_timestamp(authority, release.commitment)
        except TimestampError as error:
            is_default = authority == _DEFAULT_AUTHORITY
            fallback = _FALLBACK_AUTHORITY if is_default else _DEFAULT_AUTHORITY
            raise TimestampError(f"{error}. Another authority is {fallback}") from error
        if not verify_timestamp(timestamp, release.commitment, roots):
            raise TimestampError(
                f"`check` would not trust the timestamp from {timestamp.authority}, so it was not "
                f"saved. The default authority is {_DEFAULT_AUTHORITY}, and --trust PEM accepts "
                "another root"
            )
        save_key(add_timestamp(load_key(key), release.number, timestamp), key)
        date = format_utc(timestamp.time)
        print_lines(f"Release {release.number} is dated {date} by {timestamp.authority}")
    print_lines("Only the commitment was sent. If the key is registered, register it again.")
    if trust:
        print_lines("Whoever checks your evidence must pass the same --trust, or `check` exits 3.")


def _parse_work(**fields: object) -> Work:
    specified_fields = {name: value for name, value in fields.items() if value is not None}
    try:
        return Work.model_validate(specified_fields)
    except ValueError as error:
        raise UsageError(f"the work's {format_error(error)}") from error


def _create_client(settings: Settings, url: str) -> "PortalClient":
    """Create a portal client. The token has no option, since other users can read argv."""
    from scanner.portal.registration import PortalClient

    if settings.token:
        return PortalClient(url, settings.token.get_secret_value().strip())
    if not sys.stdin.isatty():
        raise UsageError("set LORAGUARD_TOKEN to the token that the portal's operator issued")
    try:
        return PortalClient(url, typer.prompt("Your portal token", hide_input=True).strip())
    except typer.Abort as error:  # Typer would exit with code 1, which means a match.
        raise typer.Exit(ExitCode.INTERRUPTED) from error


def _resolve_owner(client: "PortalClient | None", requested_owner: str | None) -> str:
    owner = client.fetch_owner_name() if client else requested_owner
    if not owner:
        raise UsageError("name the owner with --owner, or a portal with --server")
    if requested_owner and requested_owner.strip() != owner.strip():
        raise UsageError(f"the token belongs to {owner}, and not to {requested_owner}")
    return owner


def _print_registration(target: KeyOrFingerprint, registrant: str) -> None:
    if not isinstance(target, Key):
        print_lines(
            f"Registered {target.name} as {target.id} to {registrant}",
            "With no mark, a copy can only be a lead, and never evidence.",
        )
        return
    for release in target.releases:
        if not (release.triggers or release.tag):
            print_lines(f"Release {release.number} is only a tag, so scans cannot detect it.")
    print_lines(
        f"Registered key {target.id} (up to release {len(target.releases)}) to {registrant}"
    )
