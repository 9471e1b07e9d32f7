"""The Hub's rate limits: a fixed window, with one quota for the API and one for files."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from fastapi import Request
from fastapi.responses import JSONResponse, Response
from starlette.middleware.base import RequestResponseEndpoint


@dataclass
class Quotas:
    """The requests allowed per window, by default to an anonymous client, and usage counters."""

    api: int = 500
    resolvers: int = 3000
    window_seconds: int = 300
    request_counts: Counter[str] = field(default_factory=Counter)
    rejected_count: int = 0
    _window_index: float = -1
    _window_counts: Counter[str] = field(default_factory=Counter)

    async def limit_request(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        """Count `request` against its quota, and respond with 429 if it exceeds that quota."""
        if request.scope["path"].startswith("/api/cdn/"):
            return await call_next(request)
        kind = "api" if request.scope["path"].startswith("/api/models") else "resolvers"
        window_index, elapsed = divmod(time.time(), self.window_seconds)
        if window_index != self._window_index:
            self._window_index = window_index
            self._window_counts.clear()
        self._window_counts[kind] += 1
        self.request_counts[kind] += 1
        limit = getattr(self, kind)
        remaining_count = limit - self._window_counts[kind]
        reset_seconds = math.ceil(self.window_seconds - elapsed)
        headers = {
            "RateLimit": f'"{kind}";r={max(remaining_count, 0)};t={reset_seconds}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={limit};w={self.window_seconds}',
        }
        if remaining_count < 0:
            self.rejected_count += 1
            return JSONResponse({"error": "Too many requests"}, 429, headers)
        response = await call_next(request)
        response.headers.update(headers)
        return response
