"""Running scans at a fixed interval, and logging their results."""

from contextlib import ExitStack, closing
from datetime import UTC, datetime
from threading import Event

import structlog
from apscheduler.schedulers.background import BackgroundScheduler

from scanner.daemon.monitor import Monitor
from scanner.http_server import serve_in_thread
from scanner.notifications.delivery import process_notifications
from scanner.scan.lock import ScanRunningError
from scanner.scan.reporting import ScanResult
from scanner.scan.scanner import NoKeyError, Scanner, ScanSummary, create_workers
from scanner.settings import Settings
from watermarking.errors import format_error

_SCAN_TIMEOUT_SECONDS = 450

log = structlog.get_logger()


def run_daemon(settings: Settings, stop: Event) -> None:
    """Scan at startup and then periodically, until `stop` is set."""
    monitor = Monitor(settings)

    def handle_result(result: ScanResult) -> None:
        monitor.record_activity()
        _log_result(result)

    with ExitStack() as stack:
        if settings.monitor_port is not None:
            app = monitor.create_app()
            server = serve_in_thread(app, settings.monitor_port, settings.monitor_host)
            log.info("monitor started", url=stack.enter_context(server))
        workers = stack.enter_context(closing(create_workers(settings)))
        scheduler = BackgroundScheduler(timezone=UTC)
        scheduler.add_job(
            _run_scan_cycle,
            "interval",
            [Scanner(settings, workers, handle_result, stop), monitor],
            seconds=settings.interval_seconds,
            next_run_time=datetime.now(UTC),
            misfire_grace_time=None,  # By default, a run that starts a second late is dropped.
        )
        log.info("daemon started", hub=settings.hub, interval_seconds=settings.interval_seconds)
        scheduler.start()
        try:
            stop.wait()
        finally:
            stop.set()
            scheduler.shutdown()
    log.info("daemon stopped")


def _run_scan_cycle(scanner: Scanner, monitor: Monitor) -> None:
    """Process the backlog in time-limited scans, so that uploads and notifications interleave."""
    is_unfinished = True
    while is_unfinished and not scanner.stop.is_set():
        is_unfinished = _run_logged_scan(scanner, monitor)
        try:
            process_notifications(scanner.settings, scanner.stop)
        except Exception as error:
            log.error("follow-up failed", problem=format_error(error))


def _run_logged_scan(scanner: Scanner, monitor: Monitor) -> bool:
    summary = ScanSummary()
    try:
        scanner.scan(timeout=_SCAN_TIMEOUT_SECONDS, summary=summary)
    except (NoKeyError, ScanRunningError) as error:
        monitor.record_scan("skipped")
        log.info("scan skipped", problem=str(error))
        return False
    except Exception as error:  # The next scan may succeed.
        monitor.record_scan("failed")
        log.error("scan failed", problem=format_error(error))
        return False
    finally:
        monitor.add_verdicts(summary.verdict_counts)
    monitor.record_scan("failed" if summary.crawl_error else "finished")
    if summary.crawl_error:
        log.error("crawl failed", problem=summary.crawl_error)
    log.info(
        "scan finished",
        repos=summary.repo_count,
        tests=summary.test_count,
        owed=summary.pending_count,
        **summary.verdict_counts,
    )
    return summary.timed_out


def _log_result(result: ScanResult) -> None:
    fields: dict[str, object] = {"path": result.location.path, "verdict": result.verdict}
    if result.finding:
        for name in ("operation", "log10_p", "reason", "release", "tests"):
            fields[name] = getattr(result.finding, name)
    fields["repo"] = result.location.repo
    fields["reason_code"] = result.reason_code and result.reason_code.value
    write_event = log.warning if result.verdict == "match" else log.info
    write_event("candidate", **{name: value for name, value in fields.items() if value is not None})
