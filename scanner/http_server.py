"""Listening on a port, for the portal, the daemon's monitor and the local Hub."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from starlette.types import ASGIApp

from watermarking.errors import OptionError

HOST = "127.0.0.1"


def create_listener(host: str, port: int) -> socket.socket:
    """Create a listening socket. Port 0 selects a free port."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise OptionError(f"cannot listen on port {port} of {host}: {error.strerror}") from error
    # Connections inherit this. Without it, a small response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def serve_in_thread(app: ASGIApp, port: int = 0, host: str = HOST) -> Iterator[str]:
    """Serve `app` from a thread until the block ends, and yield its URL."""
    config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with create_listener(host, port) as listener:
        url = f"http://{host}:{listener.getsockname()[1]}"
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
