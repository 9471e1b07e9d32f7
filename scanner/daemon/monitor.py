"""The daemon's health endpoint and Prometheus metrics."""

import time
from collections.abc import Iterator, Mapping
from typing import Literal

import prometheus_client
from fastapi import FastAPI
from fastapi.responses import JSONResponse, Response
from prometheus_client.core import CollectorRegistry, Counter, GaugeMetricFamily
from prometheus_client.registry import Collector

from scanner.settings import Settings

_MAX_CONSECUTIVE_FAILURES = 3
_STALL_TIMEOUT_SECONDS = 2 * 3600
"""Added to the interval. A first crawl, or the download of a large base, can take an hour."""


class Monitor(Collector):
    """Neither of its endpoints names a repo, an owner or a key."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metrics = metrics = CollectorRegistry(auto_describe=False)
        self._scans = Counter("loraguard_scans", "Scans.", ["result"], registry=metrics)
        self._files = Counter("loraguard_files", "Files reported.", ["verdict"], registry=metrics)
        prometheus_client.ProcessCollector(registry=metrics)
        metrics.register(self)
        self._active_at = time.monotonic()
        self._failure_count = 0

    def record_activity(self) -> None:
        self._active_at = time.monotonic()

    def add_verdicts(self, verdict_counts: Mapping[str, int]) -> None:
        """Add a scan's final counts. A verdict can change within a scan, and a counter cannot."""
        for verdict, file_count in verdict_counts.items():
            self._files.labels(verdict).inc(file_count)

    def record_scan(self, result: Literal["finished", "failed", "skipped"]) -> None:
        self._scans.labels(result).inc()
        self._active_at = time.monotonic()
        self._failure_count = self._failure_count + 1 if result == "failed" else 0

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with self._settings.open_registry() as registry:
            backlog = registry.measure_backlog()
        gauges = {
            "backlog_files": ("Files listed and not yet fetched.", backlog.file_count),
            "backlog_tests": ("Tests pending.", backlog.test_count),
            "lag_seconds": ("The wait of the oldest file not yet fetched.", backlog.lag_seconds),
            "crawl_lag_seconds": ("The age of the last complete crawl.", backlog.crawl_lag_seconds),
        }
        for name, (description, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"loraguard_{name}", description, value)

    def create_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get("/healthz")
        def get_health() -> JSONResponse:
            inactive_seconds = time.monotonic() - self._active_at
            if inactive_seconds > self._settings.interval_seconds + _STALL_TIMEOUT_SECONDS:
                return JSONResponse({"status": "stalled"}, 503)
            if self._failure_count >= _MAX_CONSECUTIVE_FAILURES:
                return JSONResponse({"status": "failing"}, 503)
            return JSONResponse({"status": "ok"})

        @app.get("/metrics")
        def get_metrics() -> Response:
            body = prometheus_client.generate_latest(self._metrics)
            return Response(body, media_type=prometheus_client.CONTENT_TYPE_LATEST)

        return app
