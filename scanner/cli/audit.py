"""The `audit` command."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from scanner.allocator import reuse_freed_memory
from scanner.cli import options
from scanner.cli.output import print_lines
from scanner.settings import load_settings
from watermarking.files import require_unused_path, stage_directory
from watermarking.keys.keyfile import load_key
from watermarking.training.prompt_files import read_examples


def audit_adapter(
    adapter: Annotated[Path, Argument(help="Your marked adapter.")],
    key_path: options.KeyOption,
    output_directory: options.OptionalOutputDirectoryOption = None,
    other_adapters: Annotated[
        list[str] | None,
        Option("--other", metavar="ADAPTER", help="Up to 9 adapters to merge. Default: noise."),
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="PROMPTS", help="Typical prompts, preferably with answers.")
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Skip the attacks and defenses that need training.")
    ] = False,
    base: options.BaseOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Run removal attacks on your marked adapter, and report which of them the mark survives."""
    key = load_key(key_path)
    examples = read_examples(data) if data else []
    base_names = [release.triggers.base.name for release in key.releases if release.triggers]
    bases = dict.fromkeys(base_names, base) if base else None
    settings = load_settings(bases=bases, device=device, precision=precision)
    output_directory = output_directory or Path(tempfile.mkdtemp(prefix="loraguard-audit-"))
    require_unused_path(output_directory)

    from scanner.audit_page import write_audit
    from scanner.suspects.resolver import load_adapters
    from scanner.workers.pool import create_detector
    from watermarking.attacks.audit import AuditOptions, run_audit
    from watermarking.dialects.reading import read_adapter

    marked_adapter = read_adapter(adapter).adapter
    merge_partners = load_adapters(settings, other_adapters or [], "adapter")
    audit_options = AuditOptions(merge_partners, examples, quick)
    reuse_freed_memory()
    with stage_directory(output_directory) as staging_path:
        report = run_audit(create_detector(settings), marked_adapter, key, audit_options)
        write_audit(report, adapter.resolve().name, staging_path)
    match_count = sum(result.verdict == "match" for result in report.results)
    successful_attacks = [result for result in report.results if result.is_successful]
    print_lines(
        f"The mark was detected after {match_count} of {len(report.results)} attacks.",
        *(f"Evades detection: {result.family}, {result.setting}" for result in successful_attacks),
        *(f"Not run: {description}" for description in report.not_run),
        f"Report: {output_directory / 'index.html'}",
    )
