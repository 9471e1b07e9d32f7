"""The operations of one owner. Pages and the API access an owner's data only through them."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from fastapi import HTTPException

from registry.accounts import Owner
from registry.database import RegistryError
from registry.keys import KeyOwnershipError
from registry.matches import Match, MatchStatus
from registry.progress import UnreadKind
from registry.registry import Registry
from registry.works import Work
from scanner import schemas
from scanner.evidence.planning import ExportOptions, load_match_key, plan_export
from scanner.jobs.exports import get_exports_directory
from scanner.notifications.mail import validate_email_address
from scanner.notifications.webhook import create_webhook, parse_webhook_url
from scanner.portal import views
from scanner.portal.registration import Registration, strip_paths
from scanner.portal.state import CONTACT_CHANGE_LIMIT, EXPORT_LIMIT, Portal
from scanner.schemas import JsonObject
from watermarking.keys.fingerprint import Fingerprint


class Account:
    """An authenticated owner. Another owner's key or match gives the same 404 as a missing one."""

    def __init__(self, portal: Portal, owner: Owner) -> None:
        self.portal = portal
        self.settings = portal.settings
        self.owner = owner

    @property
    def _registry(self) -> Registry:
        return self.portal.registry

    def list_keys(self) -> list[JsonObject]:
        return list(map(schemas.serialize_key, self._registry.works.list_by_owner(self.owner.id)))

    def get_key_summary(self, key_id: str) -> JsonObject:
        for key in self.list_keys():
            if key["id"] == key_id:
                return key
        raise HTTPException(404, "you have no such key")

    def get_key(self, key_id: str) -> JsonObject:
        return views.build_key_details(self._registry, self.get_key_summary(key_id))

    def register_key(self, registration: Registration) -> str:
        """Register a key or a fingerprint, and return its id."""
        key = strip_paths(registration.key)
        if isinstance(key, Fingerprint) and key.owner != self.owner.name:
            raise HTTPException(400, "the fingerprint was computed for another owner")
        try:
            self._registry.keys.register_key(
                key, self.owner.name, registration.allow, registration.work, self.settings.key_quota
            )
        except KeyOwnershipError:  # Its message names the other owner.
            raise HTTPException(400, "this key is already registered to another owner") from None
        return key.id

    def update_key(self, key_id: str, work: Work, allow_list: Sequence[str] | None) -> None:
        with self._registry.open_transaction():
            self._registry.works.update_metadata(self.get_key_summary(key_id)["id"], work)
            if allow_list is not None:
                self._registry.works.extend_allow_list(key_id, allow_list, replace=True)

    def delete_key(self, key_id: str) -> None:
        self._registry.keys.delete_key(self.get_key_summary(key_id)["id"])
        shutil.rmtree(get_exports_directory(self.settings, key_id), ignore_errors=True)

    def list_tests(self, key_id: str, unfinished: bool, before: int) -> list[JsonObject]:
        key = self.get_key_summary(key_id)
        files = self._registry.progress.list_tests(key["id"], unfinished=unfinished, before=before)
        return list(map(schemas.serialize_scanned_file, files))

    def list_unread_files(self, kind: UnreadKind, before: int) -> list[JsonObject]:
        files = self._registry.progress.list_unread(kind, before)
        return list(map(schemas.serialize_scanned_file, files))

    def count_skipped_files(self) -> Counter[str]:
        return self._registry.skipped.count_by_code()

    def get_scanned_until(self) -> datetime | None:
        covered_range = self._registry.crawls.get_covered_range(self.settings.hub)
        return covered_range.end if covered_range else None

    def list_matches(self, status: MatchStatus, allowed: bool, before: int) -> list[JsonObject]:
        key_ids = [key["id"] for key in self.list_keys()]
        matches = self._registry.matches.list_page(key_ids, status, allowed=allowed, before=before)
        return list(map(schemas.serialize_match, matches))

    def get_match(self, match_id: int) -> views.MatchView:
        return views.build_match_view(self.settings, self._registry, self._load_match(match_id))

    def set_match_status(self, match_id: int, status: MatchStatus) -> None:
        self._registry.matches.set_status(self._load_match(match_id).id, status)

    def preview_export(self, match_id: int, triggers_only: bool) -> JsonObject:
        match = self._load_match(match_id)
        key = load_match_key(self._registry, match)
        plan = plan_export(self._registry, match, key, triggers_only)
        return views.serialize_export_preview(plan)

    def start_export(self, match_id: int, options: ExportOptions) -> None:
        """Queue an export, provided that `options` confirm every warning in its preview."""
        preview = self.preview_export(match_id, options.triggers_only)
        if not (preview["is_conclusive"] or options.inconclusive):
            raise HTTPException(400, "this match is not conclusive: confirm to export it anyway")
        if preview["is_last"] and not options.last_packet:
            raise HTTPException(400, "this needs the release's last packet: confirm its disclosure")
        self.portal.enforce_rate_limit(EXPORT_LIMIT, self.owner.id)
        self._registry.exports.begin_job(match_id, self.owner.id)
        self.portal.exporter.submit_export(match_id, self._load_match(match_id).key_id, options)

    def get_file_path(self, match_id: int, name: str) -> Path:
        if path := views.list_match_files(self.settings, self._load_match(match_id)).get(name):
            return path
        raise HTTPException(404, "this match has no such file")

    def get_notifications(self) -> JsonObject:
        contact = self._registry.contacts.get_contact(self.owner.id)
        messages = self._registry.outbox.list_recent(self.owner.id)
        # The URL's path may be a secret, so only its host is returned.
        host = parse_webhook_url(contact.webhook.url).host if contact.webhook else None
        return {
            "email": contact.email,
            "webhook_host": host,
            "messages": list(map(schemas.serialize_message, messages)),
        }

    def set_email(self, address: str) -> None:
        self.portal.enforce_rate_limit(CONTACT_CHANGE_LIMIT, self.owner.id)
        email = validate_email_address(address, self.settings) if address else None
        self._update_contact(email=email)

    def set_webhook(self, url: str) -> str | None:
        """Replace the webhook and return its signing secret, which cannot be retrieved later."""
        self.portal.enforce_rate_limit(CONTACT_CHANGE_LIMIT, self.owner.id)
        webhook = create_webhook(url, self.settings.webhook_networks) if url else None
        self._update_contact(webhook=webhook)
        return webhook.secret if webhook else None

    def _update_contact(self, **fields: object) -> None:
        with self._registry.open_transaction():
            contact = self._registry.contacts.get_contact(self.owner.id)
            self._registry.contacts.set_contact(self.owner.id, contact.model_copy(update=fields))
            self._registry.outbox.retry_unsent(self.owner.id)

    def _load_match(self, match_id: int) -> Match:
        with suppress(RegistryError):
            match = self._registry.matches.get_match(match_id)
            if match.owner == self.owner.name:
                return match
        raise HTTPException(404, "you have no such match")
