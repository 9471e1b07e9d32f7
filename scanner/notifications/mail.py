"""Sending a notification through the operator's mail server."""

import re
import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate, parseaddr
from functools import partial
from socket import socket
from typing import cast
from urllib.parse import urlsplit

from scanner.notifications.errors import DeliveryError
from scanner.settings import LOOPBACK_HOSTS, Settings
from scanner.text import escape_control_characters

_TIMEOUT_SECONDS = 30
_ADDRESS = re.compile(r"[\w.+'-]{1,64}@[A-Za-z0-9][A-Za-z0-9.-]{0,188}", re.ASCII)
_PUBLIC_DOMAIN = re.compile(r"(?:[a-z0-9-]+\.)+(?!local(?:host|domain)?$)[a-z][a-z0-9-]+")
_UNKNOWN_COMMAND_CODES = (500, 502)
_MAX_ERROR_CHARS = 300


def validate_email_address(address: str, settings: Settings) -> str:
    """Return `address` if it is one plain address, and the operator has a mail server."""
    _get_smtp_host(settings)
    if not _ADDRESS.fullmatch(address):
        raise DeliveryError("expected one e-mail address, such as name@example.org")
    return address


def send_mail(settings: Settings, address: str, message_id: str, text: str) -> None:
    """Send `text`, whose first line is the subject, to `address`."""
    host = _get_smtp_host(settings)
    subject, _, body = text.partition("\n")
    mail = EmailMessage()
    mail["From"] = settings.mail_from
    mail["To"] = address
    mail["Subject"] = subject
    mail["Date"] = formatdate(usegmt=True)
    mail["Message-ID"] = f"<{message_id}@loraguard.invalid>"
    mail["Auto-Submitted"] = "auto-generated"
    mail.set_content(body.lstrip())
    context = ssl.create_default_context()
    is_implicit_tls = settings.smtp_port == smtplib.SMTP_SSL_PORT
    connect = partial(smtplib.SMTP_SSL, context=context) if is_implicit_tls else smtplib.SMTP
    try:
        # The EHLO name is a placeholder, since smtplib's default needs a DNS lookup.
        with connect(host, settings.smtp_port, "localhost", timeout=_TIMEOUT_SECONDS) as server:
            server.local_hostname = _select_ehlo_name(server, settings)
            # smtplib's automatic retry with HELO would discard the server's error.
            code, reply = server.ehlo()
            if code in _UNKNOWN_COMMAND_CODES:
                code, reply = server.helo()
            if code != 250:
                raise smtplib.SMTPHeloError(code, reply)
            if not (is_implicit_tls or host in LOOPBACK_HOSTS):
                server.starttls(context=context)
            if settings.smtp_user and settings.smtp_password:
                server.login(settings.smtp_user, settings.smtp_password.get_secret_value())
            server.send_message(mail, to_addrs=[address])
    except OSError as error:
        detail = _format_smtp_error(error, settings)
        # The cause may quote the SMTP password.
        raise DeliveryError(f"the mail server did not accept the message ({detail})") from None


def _select_ehlo_name(server: smtplib.SMTP, settings: Settings) -> str:
    """Return the portal's or the sender's domain, or else the connection's address literal.

    RFC 5321 allows only a fully qualified name or a literal, and a container's hostname is neither.
    """
    portal_host = urlsplit(settings.portal_url or "").hostname or ""
    sender_domain = parseaddr(settings.mail_from)[1].rpartition("@")[2].lower()
    for name in (portal_host, sender_domain):
        if _PUBLIC_DOMAIN.fullmatch(name):
            return name
    address = cast(socket, server.sock).getsockname()[0]
    return f"[IPv6:{address}]" if ":" in address else f"[{address}]"


def _format_smtp_error(error: OSError, settings: Settings) -> str:
    """Return the server's code and text on one line, without the password, since owners see it."""
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        error = smtplib.SMTPResponseException(*next(iter(error.recipients.values())))
    if isinstance(error, smtplib.SMTPResponseException):
        reply = error.smtp_error
        text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
        message = f"{error.smtp_code} {text}"
    else:
        message = f"{type(error).__name__}: {error}"
    if settings.smtp_password:
        message = message.replace(settings.smtp_password.get_secret_value(), "***")
    return escape_control_characters(" ".join(message.split()))[:_MAX_ERROR_CHARS]


def _get_smtp_host(settings: Settings) -> str:
    if not settings.smtp_host:
        raise DeliveryError("the operator has configured no mail server")
    return settings.smtp_host
