"""The scanning commands: `scan` runs once, and `daemon` runs periodically."""

import logging
import signal
import sys
from threading import Event
from typing import TYPE_CHECKING, Annotated

from typer import Option

from scanner.cli import options
from scanner.cli.output import POSSIBLE_SOURCE_NOTE, format_finding, print_lines
from scanner.settings import Settings, load_settings
from watermarking.errors import LoraGuardError

if TYPE_CHECKING:
    from scanner.scan.reporting import ScanResult

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class IncompleteCrawlError(LoraGuardError):
    """The pending tests ran, but the Hub could not be listed completely."""


def scan_hub(
    hub: options.HubOption = None,
    full: Annotated[
        bool, Option("--full", help="List the Hub's whole history, and retry denied files.")
    ] = False,
    thorough: options.ThoroughOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Crawl the Hub once, then run every pending test."""
    settings = load_settings(hub=hub, thorough=thorough, device=device, precision=precision)
    run_and_print_scan(settings, full=full)


def run_and_print_scan(settings: Settings, *, full: bool = False) -> None:
    """Run one scan and send its notifications. Print every result, and then a summary."""
    from scanner.notifications.delivery import process_notifications
    from scanner.scan.scanner import run_scan

    summary = run_scan(settings, None, _print_result, full=full)
    process_notifications(settings)
    if summary.crawl_error:
        raise IncompleteCrawlError(summary.crawl_error)
    verdict_counts = sorted(summary.verdict_counts.items())
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in verdict_counts)
    line = f"Listed {summary.repo_count} repos and ran {summary.test_count} tests: "
    line += f"{verdicts or 'nothing new'}."
    if summary.pending_count:
        line += f" Tests pending: {summary.pending_count}; `loraguard status` lists the reasons."
    print_lines(line)


def start_daemon(
    hub: options.HubOption = None,
    interval: Annotated[
        float | None, Option(metavar="SECONDS", help="The scan interval. Default: 900.")
    ] = None,
    monitor_port: Annotated[
        int | None, Option(metavar="PORT", help="Serve /healthz and /metrics on this port.")
    ] = None,
    thorough: options.ThoroughOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
) -> None:
    """Scan at startup and then periodically, logging JSON lines, until interrupted."""
    settings = load_settings(
        hub=hub,
        monitor_port=monitor_port,
        thorough=thorough,
        interval_seconds=interval,
        device=device,
        precision=precision,
    )
    stop_event = Event()

    def request_stop(*_: object) -> None:
        stop_event.set()
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)  # A second signal kills the process.

    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, request_stop)

    import structlog

    from scanner.daemon.scheduler import run_daemon

    # APScheduler would print a non-JSON warning whenever a scan exceeds the interval.
    logging.getLogger("apscheduler").setLevel(logging.ERROR)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=structlog.PrintLoggerFactory(sys.stdout),
    )
    run_daemon(settings, stop_event)


def _print_result(result: "ScanResult") -> None:
    label = f"{result.location.repo}/{result.location.path}"
    if not result.finding:
        print_lines(f"{result.verdict:<9} {label}  (its modules fit no registered key)")
        return
    line = format_finding(label, result.finding, result.verdict)
    if result.reason_code:
        line += f"  [{result.reason_code}]"
    print_lines(f"{line}  {POSSIBLE_SOURCE_NOTE}" if result.is_possible_source else line)
