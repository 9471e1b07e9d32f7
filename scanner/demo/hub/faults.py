"""Random fault injection: errors, hangs, corrupt downloads and malformed listings."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle

from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KINDS = ("429", "5xx", "hang", "cut")


@dataclass
class FaultConfig:
    fraction: float
    """The fraction of requests that fail. If above 0, every listing page has a malformed entry."""
    hang_seconds: float = 600
    injected_counts: Counter[str] = field(default_factory=Counter)


class FaultInjectionMiddleware:
    def __init__(self, app: ASGIApp, faults: FaultConfig) -> None:
        self._app = app
        self._faults = faults
        self._rng = random.Random(0)
        # The kinds rotate, so that a short run has all of them.
        self._api_kinds = cycle(_KINDS)
        self._file_kinds = cycle(("corrupt", *reversed(_KINDS)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        faults = self._faults
        if scope["type"] != "http" or not faults.fraction:
            return await self._app(scope, receive, send)
        is_file = scope["path"].startswith(("/api/cdn/", "/api/resolve-cache/"))
        kinds = self._file_kinds if is_file else self._api_kinds
        kind = next(kinds) if self._rng.random() < faults.fraction else None
        kind = kind or ("malformed" if scope["path"] == "/api/models" else None)
        if kind is None:
            return await self._app(scope, receive, send)
        faults.injected_counts[kind] += 1
        if kind == "hang":
            await asyncio.sleep(faults.hang_seconds)
        if kind in ("429", "5xx", "hang"):
            status = 429 if kind == "429" else self._rng.choice([500, 502, 503, 504])
            response = JSONResponse({"error": "Try again"}, status, {"Retry-After": "1"})
            return await response(scope, receive, send)
        messages: asyncio.Queue[Message] = asyncio.Queue()
        await self._app(scope, receive, messages.put)
        start = messages.get_nowait()
        body = bytearray()
        while not messages.empty():
            body += messages.get_nowait().get("body", b"")
        if kind == "corrupt" and body:
            body[self._rng.randrange(len(body))] ^= 0xFF
        if kind == "malformed" and start["status"] == 200 and (entries := json.loads(body)):
            self._rng.choice(entries)["lastModified"] = "yesterday"
            body = bytearray(json.dumps([5, *entries]).encode())
            MutableHeaders(scope=start)["Content-Length"] = str(len(body))
        await send(start)
        is_truncated = kind == "cut"
        content = bytes(body[: len(body) // 2] if is_truncated else body)
        return await send(
            {"type": "http.response.body", "body": content, "more_body": is_truncated}
        )
