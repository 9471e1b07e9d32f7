"""The operator's commands: `serve` and `token` for the portal, and `backup` and `restore`."""

import signal
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from scanner.backup import create_backup, restore_backup, write_backup
from scanner.cli import options
from scanner.cli.options import STANDARD_STREAM, UsageError
from scanner.cli.output import print_lines, print_stderr
from scanner.settings import LOOPBACK_HOSTS, load_settings

_MAX_CONNECTIONS = 256
_BACKUP_WARNING = "It decrypts every registered key, so keep it as secret as they are."

token_app = Typer(no_args_is_help=True)


def serve_portal(
    host: Annotated[str, Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: options.PortOption = 8080,
) -> None:
    """Serve the owners' portal and its JSON API. `loraguard token issue` grants access."""
    settings = load_settings()
    if host not in LOOPBACK_HOSTS and not settings.portal_url:
        raise UsageError(
            f"--host {host} is not loopback, and owners upload their keys: put the portal behind "
            "an HTTPS proxy, and set LORAGUARD_PORTAL_URL to the proxy's URL"
        )

    import uvicorn

    from scanner.http_server import create_listener
    from scanner.portal.app import create_app
    from scanner.portal.state import Portal

    # Uvicorn re-raises the signal after shutdown, when running exports must still be terminated.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with create_listener(host, port) as listener, Portal(settings) as portal:
        config = uvicorn.Config(
            create_app(portal),
            lifespan="off",
            log_level="warning",
            server_header=False,
            proxy_headers=bool(settings.portal_url),
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=5,
        )
        url = f"http://{host}:{listener.getsockname()[1]}"
        print_lines(f"Serving the portal for {settings.home} at {url}")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


@token_app.command("issue")
def issue_token(
    owner: Annotated[str, Argument(metavar="NAME", help="The owner's name, as shown in evidence.")],
) -> None:
    """Issue a token to an owner, adding the owner if new. The token is printed only once."""
    with load_settings().open_registry() as registry:
        token_id, secret = registry.owners.issue_token(owner)
    print_stderr(f"Token {token_id}, for {owner.strip()}. Only its hash is stored:")
    print_lines(secret)


@token_app.command("list")
def list_tokens() -> None:
    """List the issued tokens."""
    with load_settings().open_registry() as registry:
        tokens = registry.owners.list_tokens()
    for token in tokens:
        state = "revoked" if token.is_revoked else "valid"
        print_lines(f"{token.id:>4}  {state:<7}  {token.issued_at:%Y-%m-%d}  {token.owner}")
    if not tokens:
        print_stderr("No token has been issued.")


@token_app.command("revoke")
def revoke_token(
    token_id: Annotated[int, Argument(metavar="ID", help="From `loraguard token list`.")],
) -> None:
    """Revoke a token, and end the sessions that it started."""
    with load_settings().open_registry() as registry:
        registry.owners.revoke_token(token_id)
    print_lines(f"Revoked token {token_id}.")


def back_up_registry(
    path: Annotated[Path, Argument(metavar="FILE", help="A new tar file, or - for stdout.")],
) -> None:
    """Back up the registry, its vault key and the files of matches. Safe while a daemon runs."""
    if path != STANDARD_STREAM:
        omitted_hashes = create_backup(load_settings(), path)
        print_lines(f"Wrote {path}. {_BACKUP_WARNING}")
    elif sys.stdout.isatty():
        raise UsageError("FILE is -, but stdout is a terminal: redirect it or name a file")
    else:
        omitted_hashes = write_backup(load_settings(), sys.stdout.buffer)
        print_stderr(f"Wrote the backup to stdout. {_BACKUP_WARNING}")
    for content_hash in omitted_hashes:
        print_stderr(f"Omitted files/{content_hash}, which is missing or has changed.")


def restore_registry(
    path: Annotated[Path, Argument(metavar="FILE", help="A backup, or - for stdin.")],
) -> None:
    """Restore a backup into a new or empty home directory."""
    settings = load_settings()
    is_stdin = path == STANDARD_STREAM
    source_name = "stdin" if is_stdin else str(path)
    with nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb") as stream:
        restore_backup(settings, stream, source_name)
    print_lines(f"Restored {source_name} to {settings.home}")
