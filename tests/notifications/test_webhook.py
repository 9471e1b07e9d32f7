"""Webhook validation and delivery. No test resolves a real name or leaves loopback."""

import shutil
import socket
import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_address, ip_network
from threading import Thread

import pytest
from fastapi.responses import RedirectResponse
from fixtures.receivers import NEW_CERTIFICATE

from registry.contacts import Webhook
from scanner.notifications import mail, webhook
from scanner.notifications.errors import DeliveryError
from scanner.notifications.webhook import is_public
from scanner.settings import Settings

LOOPBACK_NETWORKS = [ip_network("127.0.0.1/32")]


def post_empty_body(url, allowed_networks):
    webhook.post_webhook(Webhook(url=url, secret="whsec_" + "A" * 32), "id", "{}", allowed_networks)


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1",
        "0.0.0.0",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.0.1",
        "169.254.0.1",
        "100.64.0.1",
        "224.0.0.1",
        "::1",
        "::",
        "fe80::1",
        "fd00::1",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
        "2001::1",
    ],
)
def test_private_address_in_any_encoding_is_not_public(address):
    assert not is_public(ip_address(address))


def test_webhook_is_rejected_for_private_address_or_plain_http(monkeypatch):
    addresses = [ip_address("9.9.9.9"), ip_address("2600::1")]
    monkeypatch.setattr(webhook, "resolve_host", lambda _: addresses)
    assert webhook.create_webhook("https://hook.test/x", []).secret.startswith("whsec_")
    with pytest.raises(DeliveryError, match="needs https"):
        webhook.create_webhook("http://hook.test/x", [])
    addresses.append(ip_address("10.0.0.1"))
    with pytest.raises(DeliveryError, match="private"):
        webhook.create_webhook("https://hook.test/x", [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1"])
def test_loopback_is_rejected_by_default(webhook_receiver, host):
    with pytest.raises(DeliveryError, match="private"):
        post_empty_body(webhook_receiver.url.replace("127.0.0.1", host), [])
    assert not webhook_receiver.received


def test_host_is_resolved_only_once(webhook_receiver, monkeypatch):
    resolved_hosts = []
    getaddrinfo = socket.getaddrinfo

    def resolve_once(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            resolved_hosts.append(host)
            assert len(resolved_hosts) == 1, "a second lookup would allow DNS rebinding"
        return getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_once)
    monkeypatch.setenv("ALL_PROXY", webhook_receiver.url)
    post_empty_body(webhook_receiver.url.replace("127.0.0.1", "hook.test"), LOOPBACK_NETWORKS)
    assert webhook_receiver.received[0][1]["host"].startswith("hook.test:")
    assert resolved_hosts == ["hook.test"]


def test_redirect_is_not_followed(webhook_receiver):
    webhook_receiver.response = RedirectResponse(f"{webhook_receiver.url}/inside")
    with pytest.raises(DeliveryError, match="redirects are not followed"):
        post_empty_body(webhook_receiver.url, LOOPBACK_NETWORKS)
    assert len(webhook_receiver.received) == 1


def test_unresponsive_server_ends_at_deadline(monkeypatch):
    monkeypatch.setattr(webhook, "DEADLINE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(DeliveryError) as raised:
        post_empty_body(f"http://127.0.0.1:{server.getsockname()[1]}/a-password", LOOPBACK_NETWORKS)
    assert "Timeout" in str(raised.value) and "a-password" not in str(raised.value)


@pytest.mark.parametrize("url", ["file:///etc/passwd", "https://", "x", "https://a.test:99999/"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(DeliveryError, match="is an https:// URL"):
        webhook.parse_webhook_url(url)


@pytest.mark.parametrize("address", ["a@b.test\nBcc: c@d.test", "a@b.test, c@d.test", "nobody"])
def test_invalid_email_address_is_rejected(address):
    with pytest.raises(DeliveryError, match="one e-mail address"):
        mail.validate_email_address(address, Settings(smtp_host="127.0.0.1"))


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_pinned_connection_verifies_certificate_host_name(tmp_path, monkeypatch):
    class NoContentHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()

    command = f"openssl {NEW_CERTIFICATE} -subj /CN=hook -addext subjectAltName=DNS:hook.test"
    files = ["-keyout", tmp_path / "key", "-out", tmp_path / "pem"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True, timeout=60)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "pem", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))
    monkeypatch.setattr(webhook, "resolve_host", lambda _: [ip_address("127.0.0.1")])
    with HTTPServer(("127.0.0.1", 0), NoContentHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        post_empty_body(f"https://hook.test:{server.server_port}/", LOOPBACK_NETWORKS)
        with pytest.raises(DeliveryError, match="ConnectError"):
            post_empty_body(f"https://another.test:{server.server_port}/", LOOPBACK_NETWORKS)
        server.shutdown()
