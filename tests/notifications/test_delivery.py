"""Delivery of notifications from the outbox: signing, retries and removal checks."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
import standardwebhooks
from fastapi import Response
from fastapi.responses import PlainTextResponse
from fixtures.evidence import list_matches, list_secrets

from registry.contacts import Contact
from registry.outbox import MAX_ATTEMPTS
from scanner.notifications.delivery import process_notifications
from scanner.notifications.webhook import create_webhook
from scanner.scan.scanner import run_scan
from scanner.settings import load_settings


@pytest.fixture
def webhook(tagged, hub, webhook_receiver, mailbox, cli):
    """The webhook of an owner who also has an e-mail address, a match and an allowed copy."""
    cli("register", tagged.key_path, "--owner", "An Owner", "--allow", "me", "--title", "A\nB: c")
    settings = load_settings()
    webhook = create_webhook(f"{webhook_receiver.url}/a-password", settings.webhook_networks)
    with settings.open_registry() as registry:
        contact = Contact(email="owner@example.org", webhook=webhook)
        registry.contacts.set_contact(registry.owners.get_or_create("An Owner").id, contact)
    hub.publish("me/mine", tagged.marked)
    hub.publish("thief/copy", -tagged.marked)
    run_scan(settings, None, lambda _: None)
    return webhook


def deliver_events(webhook_receiver):
    process_notifications(load_settings())
    return [json.loads(body)["type"] for body, _ in webhook_receiver.received]


def make_messages_due(home):
    with closing(sqlite3.connect(home / "registry.sqlite")) as connection, connection:
        connection.execute("UPDATE messages SET due_at = '2000' WHERE due_at NOTNULL")


def test_match_notification_is_sent_once_signed_and_without_secrets(
    tagged, webhook, webhook_receiver, mailbox, hub, cli, home, capsys
):
    assert deliver_events(webhook_receiver) == ["match.found"]
    log_output = str(capsys.readouterr())
    (hub.root / "thief/copy/README.md").write_text("A later commit")
    cli("scan")
    make_messages_due(home)
    assert deliver_events(webhook_receiver) == ["match.found"]
    data = standardwebhooks.Webhook(webhook.secret).verify(*webhook_receiver.received[0])["data"]
    assert (data["repo"], data["operation"]) == ("thief/copy", "negation")
    (mail,) = mailbox
    assert mail["Subject"] == "LoRAGuard: thief/copy carries your watermark"
    assert mail["To"] == "owner@example.org" and r"A\nB: c" in mail.get_content()
    stored = b"".join(path.read_bytes() for path in home.glob("registry.sqlite*"))
    secrets = (*list_secrets(tagged.key), webhook.secret, "a-password")
    exposed_text = f"{webhook_receiver.received}{mail.get_content()}{log_output}{stored}"
    assert not [secret for secret in secrets if secret in exposed_text]


def test_failed_webhook_is_retried_with_same_id(webhook, webhook_receiver, mailbox, home):
    webhook_receiver.response = Response(status_code=503)
    assert len(deliver_events(webhook_receiver)) == len(deliver_events(webhook_receiver)) == 1
    webhook_receiver.response = Response()
    for _ in range(2):
        make_messages_due(home)
        assert len(deliver_events(webhook_receiver)) == 2
    message_ids = {headers["webhook-id"] for _, headers in webhook_receiver.received}
    assert len(message_ids) == len(mailbox) == 1


def test_message_survives_crash_and_retries_are_bounded(webhook, webhook_receiver, home):
    with load_settings().open_registry() as registry:
        registry.outbox.announce_matches()
        while registry.outbox.claim_next():
            pass
        for _ in range(MAX_ATTEMPTS):
            make_messages_due(home)
            while message := registry.outbox.claim_next():
                registry.outbox.record_failure(message, "down")
        assert [message.state for message in registry.outbox.list_recent(1)] == ["failed"] * 2
        registry.outbox.retry_unsent(1)
    assert deliver_events(webhook_receiver) == ["match.found"]


def test_removal_and_return_of_reported_repo_are_notified(
    webhook, webhook_receiver, hub, cli, tmp_path
):
    def get_status():
        return list_matches(cli)["thief/copy"]["status"]

    deliver_events(webhook_receiver)
    cli("set-status", list_matches(cli)["thief/copy"]["id"], "reported")
    hub.faults["thief/copy"] = PlainTextResponse("", 503)  # An outage is not a removal.
    assert (deliver_events(webhook_receiver)[1:], get_status()) == ([], "reported")
    hub.faults.clear()
    shutil.move(hub.root / "thief/copy", tmp_path / "backup")
    for _ in range(2):
        assert (deliver_events(webhook_receiver)[1:], get_status()) == (["repo.gone"], "removed")
    shutil.move(tmp_path / "backup", hub.root / "thief/copy")
    assert (deliver_events(webhook_receiver)[2:], get_status()) == (["repo.returned"], "reported")
    disabled = {"X-Error-Message": "Access to this resource is disabled."}
    hub.faults["thief/copy"] = PlainTextResponse("", 403, disabled)
    assert (deliver_events(webhook_receiver)[3:], get_status()) == (["repo.gone"], "removed")
