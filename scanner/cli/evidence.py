"""The evidence commands: `report` exports a bundle, and `check` verifies one without a key."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from scanner.cli import options
from scanner.cli.options import UsageError
from scanner.cli.output import format_p_value, print_json, print_lines
from scanner.evidence.planning import ExportOptions, preview_export
from scanner.settings import Settings, load_settings
from watermarking.files import require_unused_path

if TYPE_CHECKING:
    from scanner.evidence.verification.report import Conclusion, VerificationReport

_EXIT_CODES_AND_HEADINGS: dict["Conclusion", tuple[int, str]] = {
    "conclusive": (0, "CONCLUSIVE"),
    "false": (1, "FALSE"),
    "could_not_check": (3, "COULD NOT CHECK"),
    "not_conclusive": (4, "A MATCH, BUT NOT CONCLUSIVE"),
}


def write_report(
    match_id: options.MatchArgument,
    output_directory: options.OutputDirectoryOption,
    inconclusive: Annotated[
        bool, Option("--inconclusive", help="Export even if the match is not conclusive.")
    ] = False,
    triggers_only: Annotated[
        bool, Option("--triggers-only", help="Omit the tag, and so disclose no weights.")
    ] = False,
    last_packet: Annotated[
        bool, Option("--last-packet", help="Allow disclosing the release's last packet.")
    ] = False,
    removed: Annotated[
        bool, Option("--removed", help="Export even if the file was deleted or replaced.")
    ] = False,
    with_suspect: Annotated[
        bool, Option("--with-suspect", help="Include the stored copy of the suspect file.")
    ] = False,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Write the evidence and draft notices for a match. This discloses one of four packets."""
    settings = load_settings(device=device, precision=precision)
    export_options = ExportOptions(
        inconclusive=inconclusive,
        triggers_only=triggers_only,
        last_packet=last_packet,
        removed=removed,
    )
    run_and_print_export(settings, match_id, output_directory, export_options, with_suspect)


def run_and_print_export(
    settings: Settings,
    match_id: int,
    output_directory: Path,
    export_options: ExportOptions,
    with_suspect: bool = False,
) -> None:
    """Print what the export of a match will disclose, run it, and print its result."""
    require_unused_path(output_directory)
    disclosures = preview_export(settings, match_id, export_options.triggers_only)
    print_lines("The evidence will disclose:", *(f"  - {item}" for item in disclosures))

    from scanner.evidence.export import export_evidence  # It imports torch.
    from scanner.evidence.pages import PAGE_FILE

    result = export_evidence(
        settings, match_id, output_directory, export_options, with_suspect=with_suspect
    )
    claim = result.claim
    verdict = "conclusive" if claim.is_conclusive else "not conclusive, so no notice was drafted"
    print_lines(
        f"Packet {claim.disclosed_packet.index + 1} is disclosed, and alone gives "
        f"{format_p_value(claim.log10_p)}: {verdict}.",
        f"Packets left in release {claim.release.number}: {result.undisclosed_packet_count}.",
        *result.notes,
        f"Evidence page: {output_directory.resolve() / PAGE_FILE}",
    )


def check_evidence(
    evidence: Annotated[Path, Argument(help="An evidence.json, or its directory.")],
    suspect: Annotated[
        Path | None, Option(metavar="PATH", help="A copy of the file. Default: download it.")
    ] = None,
    base: Annotated[
        str | None, Option(help="Another directory or Hub id with the bundle's base model.")
    ] = None,
    trust: Annotated[
        list[Path] | None,
        Option(metavar="PEM", help="Also trust this root for timestamps. Repeatable."),
    ] = None,
    tag_only: Annotated[
        bool, Option("--tag-only", help="Skip the triggers, and so need no base model.")
    ] = False,
    file_only: Annotated[
        bool, Option("--file-only", help="Verify --suspect, and not who published it.")
    ] = False,
    hub: options.HubOption = None,
    as_json: options.JsonOption = False,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Repeat a bundle's test. Exits 0 if conclusive, 1 if false, 3 if unchecked, 4 if weak."""
    from scanner.evidence.bundle import read_bundle_file

    settings = load_settings(hub=hub, device=device, precision=precision)
    if file_only and not suspect:
        raise UsageError("--file-only requires --suspect")
    bundle = read_bundle_file(evidence)

    from scanner.evidence.verification.checker import VerificationOptions, check_bundle

    report = check_bundle(
        settings, bundle, VerificationOptions(suspect, base, trust or (), tag_only, file_only)
    )
    exit_code, heading = _EXIT_CODES_AND_HEADINGS[report.conclusion]
    if as_json:
        print_json(report.serialize())
    else:
        _print_details(report)
        print_lines("", f"{heading}: {_format_summary(report, file_only, tag_only)}")
    raise typer.Exit(exit_code)


def _print_details(report: "VerificationReport") -> None:
    if report.claim:
        for name, value in report.subject.items():
            print_lines(f"{name.replace('_', ' ').capitalize() + ':':<12}{value}")
        print_lines("")
    print_lines(*(f"{step.state:<9}  {step.name}: {step.detail}" for step in report.steps))
    if statements := [f"  - {statement}" for statement in report.list_unverified()]:
        print_lines("", "Not verified, and only the claimant's word:", *statements)


def _format_summary(report: "VerificationReport", file_only: bool, tag_only: bool) -> str:
    if report.conclusion == "false":
        return "the bundle does not show what it claims."
    if report.conclusion == "could_not_check" or not report.claim or not report.log10_p:
        return "this says nothing for or against the claim."
    suspect = report.claim.suspect
    subject = "the file given" if file_only else f"{suspect.repo}/{suspect.path} on {suspect.hub}"
    operation = f" by {report.operation}" if report.operation else ""
    caveat = " The triggers were not checked." if tag_only and report.claim.triggers else ""
    return (
        f"{subject} holds the signer's mark{operation} ({format_p_value(report.log10_p)}). "
        f"That shows derivation, and not who the signer is or who was first.{caveat}"
    )
