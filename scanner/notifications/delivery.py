"""Delivering the outbox. A notification is built from its match's row, without the key."""

import json
import time
from contextlib import suppress
from threading import Event

import structlog

from registry.candidates import Location
from registry.outbox import Message, NotificationEvent
from registry.registry import Registry
from scanner.deadlines import StoppedError
from scanner.notifications.errors import DeliveryError
from scanner.notifications.mail import send_mail
from scanner.notifications.webhook import post_webhook
from scanner.rendering import render_template
from scanner.scan.lock import ScanRunningError, acquire_scan_lock
from scanner.schemas import serialize_webhook
from scanner.settings import Settings
from scanner.sources.factory import create_source
from scanner.sources.interface import ModelSource, SourceError

_MAX_DELIVERY_SECONDS = 120
"""Messages that remain after this wait for the next call, so that scanning continues."""
_REMOVAL_CHECK_BATCH_SIZE = 100
"""The least recently checked go first, so any number are covered within the host's quota."""

log = structlog.get_logger()


def process_notifications(settings: Settings, stop: Event | None = None) -> None:
    """Check reported repos, and send each notification that is due. Call this between scans.

    A later call retries a host, webhook or mail server that fails, and whatever remains when
    `stop` is set.
    """
    stop = stop or Event()
    with (
        settings.open_registry() as registry,
        suppress(StoppedError, ScanRunningError),  # The lock's holder will call this itself.
        acquire_scan_lock(settings),
    ):
        registry.outbox.announce_matches()
        # Deliver first too, since the host's rate limit can delay the removal check.
        _deliver_messages(settings, registry, stop)
        _check_reported_files(create_source(settings, stop=stop), registry)
        _deliver_messages(settings, registry, stop)


def _deliver_messages(settings: Settings, registry: Registry, stop: Event) -> None:
    deadline = time.monotonic() + _MAX_DELIVERY_SECONDS
    while time.monotonic() < deadline and not stop.is_set():
        if not (message := registry.outbox.claim_next()):
            return
        fields = {"match": message.match_id, "about": message.event, "channel": message.channel}
        try:
            _send_message(settings, registry, message)
        except Exception as error:  # One owner's address must not block the other owners' messages.
            is_expected = isinstance(error, DeliveryError)
            error_message = str(error) if is_expected else f"it failed ({type(error).__name__})"
            registry.outbox.record_failure(message, error_message)
            log.warning("notification failed", problem=error_message, **fields)
        else:
            registry.outbox.record_sent(message)
            log.info("notification sent", **fields)


def _send_message(settings: Settings, registry: Registry, message: Message) -> None:
    contact = registry.contacts.get_contact(message.owner_id)
    match = registry.matches.get_match(message.match_id)
    match_url = settings.portal_url and f"{settings.portal_url}/matches/{match.id}"
    body = serialize_webhook(message, match, registry.works.get_work(match.key_id).title, match_url)
    if message.channel == "webhook" and contact.webhook:
        post_webhook(contact.webhook, message.uid, json.dumps(body), settings.webhook_networks)
    elif message.channel == "email" and contact.email:
        text = render_template("notifications/mail.txt", event=message.event, match=body["data"])
        send_mail(settings, contact.email, message.uid, text)
    else:
        raise DeliveryError("its address has been removed")


def _check_reported_files(source: ModelSource, registry: Registry) -> None:
    """Queue a notification for each reported file whose presence on `source` has changed."""
    for match in registry.matches.list_reported(source.endpoint, _REMOVAL_CHECK_BATCH_SIZE):
        try:
            is_present = _is_present(source, match.location)
        except SourceError as error:
            # An outage is not a removal, and would fail the remaining requests too.
            registry.matches.record_presence(match.id, None)
            log.warning("reported repos not checked", problem=str(error))
            return
        event: NotificationEvent = "repo.returned" if is_present else "repo.gone"
        with registry.open_transaction():
            if registry.matches.record_presence(match.id, is_present):
                registry.outbox.add_message(match.id, event)
                log.info("reported repo changed", match=match.id, about=event)


def _is_present(source: ModelSource, location: Location) -> bool:
    """Return whether the file is on the main branch, or still available at its commit."""
    try:
        repo = source.read_repo(location.repo)
        if repo.disabled:
            return False
        if location.path not in repo.paths:
            source.resolve_adapter(location)
    except SourceError as error:
        if error.permanent_failure in (None, "unreadable"):
            raise
        return error.permanent_failure == "gated"
    return True
