"""Sending mail to a server that validates the EHLO name, as Postfix can."""

import re

import pytest
from aiosmtpd.smtp import AuthResult
from fixtures.receivers import serve_smtp

from scanner.notifications import mail
from scanner.notifications.errors import DeliveryError
from scanner.settings import Settings


class StrictHandler:
    def __init__(self, **error_replies):
        self.error_replies = error_replies
        self.ehlo_names = []

    async def handle_EHLO(self, server, session, envelope, hostname, responses):  # noqa: N802
        if "ehlo" in self.error_replies:
            server.loop.call_soon(server.transport.close)
            return [self.error_replies["ehlo"]]
        session.host_name = hostname
        return responses

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if not re.fullmatch(r"\[[\d.]+\]|([\w-]+\.)+(?!local)[a-z]+", session.host_name):
            return "504 5.5.2 Helo command rejected: need fully-qualified hostname"
        envelope.rcpt_tos.append(address)
        return self.error_replies.get("recipient", "250 OK")

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        self.ehlo_names.append(session.host_name)
        return self.error_replies.get("data", "250 OK")


def reject_login(server, session, envelope, mechanism, credentials):
    message = f"535 5.7.8 Bad password {credentials.password.decode()}"
    return AuthResult(success=False, handled=False, message=message)


def send_mail(handler, **options):
    with serve_smtp(handler, authenticator=reject_login, auth_require_tls=False) as port:
        settings = Settings(smtp_host="127.0.0.1", smtp_port=port, **options)
        mail.send_mail(settings, "owner@example.org", "uid", "Subject\nBody")


@pytest.mark.parametrize(
    ("options", "expected_name"),
    [
        ({}, "[127.0.0.1]"),
        ({"mail_from": "LoRAGuard <alerts@Example.org>"}, "example.org"),
        (
            {"mail_from": "a@example.org", "portal_url": "https://a.example.org:8443"},
            "a.example.org",
        ),
        ({"mail_from": "a@host.localdomain", "portal_url": "http://127.0.0.1:80"}, "[127.0.0.1]"),
    ],
)
def test_ehlo_name_is_a_domain_or_an_address_literal(options, expected_name):
    send_mail(handler := StrictHandler(), **options)
    assert handler.ehlo_names == [expected_name]


@pytest.mark.parametrize("stage", ["ehlo", "recipient", "data"])
def test_delivery_error_quotes_the_server(stage):
    with pytest.raises(DeliveryError) as raised:
        send_mail(StrictHandler(**{stage: "550 5.7.1 Blocked by \x1b[2Jpolicy"}))
    assert r"550 5.7.1 Blocked by \x1b[2Jpolicy" in str(raised.value)


def test_delivery_error_omits_the_password():
    with pytest.raises(DeliveryError, match=r"535 5.7.8 Bad password \*\*\*\)$"):
        send_mail(StrictHandler(), smtp_user="user", smtp_password="hunter2")
