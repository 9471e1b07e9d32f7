"""The commands for the results of scans: `matches`, `set-status` and `status`."""

from datetime import timedelta
from typing import Annotated

from typer import Argument, Option

from registry.matches import Match, MatchStatus
from scanner.cli import options, output
from scanner.cli.output import print_json, print_lines, print_stderr
from scanner.schemas import format_timestamp, serialize_match_line, serialize_status
from scanner.settings import load_settings

_MAX_EXAMPLES = 10


def list_matches(
    as_json: options.JsonOption = False,
    include_allowed: Annotated[
        bool, Option("--all", help="Include the repos of owners and their licensees.")
    ] = False,
) -> None:
    """List matches and leads."""
    settings = load_settings()
    with settings.open_registry() as registry:
        all_matches = registry.matches.list_all()
    matches = [match for match in all_matches if include_allowed or not match.is_allowed]
    if matches and as_json:
        print_json(*map(serialize_match_line, matches))
    elif matches:
        print_lines(*map(_format_match, matches))
    if hidden_count := len(all_matches) - len(matches):
        print_stderr(f"{hidden_count} more in allowed repos; --all shows them.")
    elif not matches and not as_json:
        print_stderr(f"No matches in {settings.home}. `loraguard status` shows what was tested.")


def set_match_status(
    match_id: options.MatchArgument,
    status: Annotated[MatchStatus, Argument(help="The new status.")],
) -> None:
    """Set the status of a match. The daemon monitors the files of reported and removed matches."""
    with load_settings().open_registry() as registry:
        registry.matches.set_status(match_id, status)
    print_lines(f"Match {match_id} is now {status}.")


def show_status(
    as_json: options.JsonOption = False,
    list_all: Annotated[
        bool, Option("--all", help="List every untested file, not ten per kind of reason.")
    ] = False,
) -> None:
    """Show coverage, backlog and lag, and the files that could not be tested in full."""
    settings = load_settings()
    with settings.open_registry() as registry:
        coverage = registry.measure_coverage(None if list_all else _MAX_EXAMPLES)
        covered_range = registry.crawls.get_covered_range(settings.hub)
    if as_json:
        print_json(serialize_status(coverage, covered_range))
        return
    backlog = coverage.backlog
    crawl_lag = backlog.crawl_lag_seconds
    lag = _format_duration(backlog.lag_seconds)
    last_crawl = "never" if crawl_lag is None else f"{_format_duration(crawl_lag)} ago"
    period = " to ".join(map(format_timestamp, covered_range)) if covered_range else "not yet"
    print_lines(
        f"Home:          {settings.home}",
        f"Keys:          {coverage.key_count}",
        f"Covered:       {settings.hub}, {period}",
        f"Last crawl:    {last_crawl}",
        f"Files listed:  {coverage.file_count}",
        f"Files pending: {backlog.file_count}, the oldest for {lag}",
        f"Tests run:     {coverage.completed_test_count}",
        f"Tests pending: {backlog.test_count}",
        f"Not in full:   {coverage.untested_counts.total()}",
    )
    for kind, file_count in coverage.untested_counts.most_common():
        print_lines(f"  {kind}: {file_count}")
        for location, reason, code in coverage.examples[kind]:
            print_lines(f"    {location.repo}/{location.path}: {reason}  [{code}]")


def _format_match(match: Match) -> str:
    details = [
        match.operation and f"by {match.operation}",
        match.log10_p is not None and output.format_p_value(match.log10_p),
        match.similarity is not None and f"similarity {match.similarity:.2f}",
        match.is_possible_source and output.POSSIBLE_SOURCE_NOTE,
        not match.is_confirmed and "withdrawn: a retest has not confirmed it",
        match.status != "new" and match.status,
    ]
    work = f"release {match.release_number}" if match.similarity is None else "unmarked"
    owner = output.join_details([match.owner, work, match.is_allowed and "allowed"])
    label = f"{match.location.repo}/{match.location.path}"
    return f"{match.id:>4}  {match.verdict:<5}  {label}  ({output.join_details(details)}; {owner})"


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
