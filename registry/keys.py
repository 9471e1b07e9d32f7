"""Owners' keys and fingerprints, and the record of which packets have been disclosed."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from registry.accounts import AccountStore
from registry.database import RegistryError, Store, format_timestamp
from registry.targets import list_targets
from registry.vault import HEADER_BYTES, KeyOrFingerprint, Vault
from registry.works import Work, WorkStore
from watermarking.keys.copies import have_common_history, merge_keys
from watermarking.keys.key import Key
from watermarking.keys.protocol import ALL_PACKETS
from watermarking.progress import report_progress
from watermarking.records import EPOCH

DecryptedKeys = dict[tuple[str, bytes], KeyOrFingerprint]
"""Keys by id and ciphertext header. A daemon caches them, since large ones are slow to parse."""

_DELETE_BATCH_SIZE = 5000
_DELETE_PAUSE_SECONDS = 0.12
"""Longer than SQLite's interval between lock attempts, so that a scan can write in between."""


class KeyOwnershipError(RegistryError):
    """The key belongs to another owner. The message names them, so only operators may see it."""


@dataclass(frozen=True)
class RegisteredKey:
    key: KeyOrFingerprint
    owner: str
    registered_at: datetime


@dataclass
class KeyStore(Store):
    _vault: Vault
    _accounts: AccountStore
    _works: WorkStore

    def register_key(
        self,
        key: KeyOrFingerprint,
        owner: str,
        allow: Sequence[str] = (),
        work: Work | None = None,
        quota: int | None = None,
    ) -> None:
        """Add `key`, or merge it into its registered version. `quota` limits the owner's keys."""
        _validate_key(key)
        with self._db.write_transaction():
            account = self._accounts.get_or_create(owner)
            if self._db.execute("SELECT 1 FROM keys WHERE id = ?", [key.id]).fetchone():
                key = self._merge_with_stored(key, account.name)
            elif quota is not None and len(self._works.list_by_owner(account.id)) >= quota:
                raise RegistryError(f"you have reached the limit of {quota} keys: delete one first")
            else:
                self.prepare_vault()
            ciphertext = self._vault.encrypt(key.model_dump_json().encode(), key.id)
            self._db.execute(
                """INSERT INTO keys (id, owner_id, sealed, registered_at) VALUES (?, ?, ?, ?)
                ON CONFLICT DO UPDATE SET sealed = excluded.sealed""",
                [key.id, account.id, ciphertext, format_timestamp()],
            )
            for target in list_targets(key):
                created_at = format_timestamp(target.created_at)
                # A running scan may cache a deleted version that had triggers and no carriers.
                needs_requeue = len(target.tested_modules) > 1
                self._db.execute(
                    """INSERT INTO releases (key_id, number, commitment, created_at, requeue)
                    VALUES (?, ?, ?, ?, ?)
                    ON CONFLICT DO UPDATE SET created_at = excluded.created_at""",
                    [key.id, target.number, target.commitment, created_at, needs_requeue],
                )
            self._works.extend_allow_list(key.id, allow)
            self._works.update_metadata(key.id, work or Work())

    def delete_key(self, key_id: str) -> None:
        """Erase a key with its results and matches. The record of its disclosures remains."""
        # After a crash in what follows, the key keeps its matches, and its tests run again.
        self._db.execute("UPDATE releases SET requeue = TRUE WHERE key_id = ?", [key_id])
        sql = """DELETE FROM results WHERE id IN (
            SELECT id FROM results WHERE release_id IN (SELECT id FROM releases WHERE key_id = ?)
            LIMIT ?
        )"""
        while self._db.execute(sql, [key_id, _DELETE_BATCH_SIZE]).rowcount == _DELETE_BATCH_SIZE:
            time.sleep(_DELETE_PAUSE_SECONDS)
        with self._db.write_transaction():
            self._db.execute("DELETE FROM matches WHERE key_id = ?", [key_id])
            self._db.execute("DELETE FROM keys WHERE id = ?", [key_id])
        self._db.truncate_wal()  # The write-ahead log still contains the encrypted key.

    def prepare_vault(self) -> None:
        """Check that the vault key decrypts the existing data, or create it if there is none."""
        sql = """SELECT sealed, id FROM keys UNION ALL
            SELECT webhook, 'webhook/' || owner_id FROM contacts WHERE webhook NOTNULL LIMIT 1"""
        if row := self._db.execute(sql).fetchone():
            self._vault.decrypt(*row)
        else:
            self._vault.create_if_missing()

    def list_ids(self) -> list[str]:
        return [key_id for (key_id,) in self._db.execute("SELECT id FROM keys ORDER BY rowid")]

    def decrypt_all(self, cached_keys: DecryptedKeys) -> DecryptedKeys:
        """Return a consistent snapshot of all keys, reusing the unchanged `cached_keys`."""
        keys = {}
        with self._db.read_transaction():
            rows = self._db.execute("SELECT rowid, id FROM keys ORDER BY rowid").fetchall()
            for key_number, (row_id, key_id) in enumerate(rows, start=1):
                with self._db.blobopen("keys", "sealed", row_id, readonly=True) as blob:
                    version = key_id, blob.read(HEADER_BYTES)  # Every encryption has a new nonce.
                if version not in cached_keys:
                    report_progress(f"Decrypting key {key_number} of {len(rows)}", transient=True)
                keys[version] = cached_keys.get(version) or self.get_key(key_id).key
        return keys

    def get_key(self, key_id: str) -> RegisteredKey:
        sql = """SELECT sealed, name, registered_at FROM keys JOIN owners ON owners.id = owner_id
            WHERE keys.id = ?"""
        if not (row := self._db.execute(sql, [key_id]).fetchone()):
            raise RegistryError(f"key {key_id} is not registered")
        key = self._vault.decrypt_key(row[0], key_id)
        return RegisteredKey(key, row[1], datetime.fromisoformat(row[2]))

    def derive_screening_secret(self, content_hash: str) -> bytes:
        """Derive the secret that selects which of a file's modules are sampled."""
        return self._vault.derive_secret(f"screening/{content_hash}")

    def get_disclosures(self, commitment: str) -> dict[int, datetime]:
        """Return the time of the first disclosure of a release's packets, by packet index."""
        sql = "SELECT packet, opened_at FROM openings WHERE commitment = ?"
        rows = self._db.execute(sql, [commitment])
        return {packet: datetime.fromisoformat(timestamp) for packet, timestamp in rows}

    def record_disclosure(self, commitment: str, packet: int) -> datetime:
        sql = "INSERT OR IGNORE INTO openings VALUES (?, ?, ?)"
        self._db.execute(sql, [commitment, packet, format_timestamp()])
        return self.get_disclosures(commitment)[packet]

    def get_secret_packets(self, commitment: str, seen_at: datetime | None) -> frozenset[int]:
        """Return the packets that were undisclosed at `seen_at`, or now if it is None."""
        return ALL_PACKETS - {
            packet
            for packet, disclosed_at in self.get_disclosures(commitment).items()
            if seen_at is None or disclosed_at <= seen_at
        }

    def _merge_with_stored(self, key: KeyOrFingerprint, owner: str) -> KeyOrFingerprint:
        stored_record = self.get_key(key.id)
        if stored_record.owner != owner:
            raise KeyOwnershipError(f"this key is already registered to {stored_record.owner}")
        if isinstance(key, Key) and isinstance(stored_record.key, Key):
            return self._merge_releases(stored_record.key, key)
        # A fingerprint keeps its earliest date. Different parents invalidate its scores.
        old_target, new_target = list_targets(stored_record.key)[0], list_targets(key)[0]
        if old_target.commitment != new_target.commitment:
            self._db.execute("DELETE FROM matches WHERE key_id = ?", [key.id])
            self._db.execute("DELETE FROM releases WHERE key_id = ?", [key.id])
        created_at = min(old_target.created_at, new_target.created_at)
        return key.model_copy(update={"created_at": created_at})

    def _merge_releases(self, stored_key: Key, key: Key) -> Key:
        if not have_common_history(stored_key, key):
            raise RegistryError("this key's releases differ from those already registered")
        # Carriers that were withheld until now must be tested on every earlier file.
        pairs = zip(stored_key.releases, key.releases, strict=False)
        self._db.executemany(
            "UPDATE releases SET queued_through = 0, requeue = TRUE WHERE commitment = ?",
            [[new.commitment] for old, new in pairs if new.tag and not old.tag],
        )
        return merge_keys(stored_key, key)


def _validate_key(key: KeyOrFingerprint) -> None:
    """Reject a key that would hide every copy, or disrupt the scan for other owners."""
    if not (dates := [target.created_at for target in list_targets(key)]):
        raise RegistryError("the key lists no release")
    if isinstance(key, Key):
        dates += [timestamp.time for release in key.releases for timestamp in release.timestamps]
        # No sample could clear a file, so every file would be downloaded in full.
        if any(release.tag and release.tag.has_zero_carrier for release in key.releases):
            raise RegistryError("the key's tag has a carrier of zeros, which `embed` never makes")
    if not all(EPOCH < date < datetime.now(UTC) + timedelta(days=1) for date in dates):
        raise RegistryError("the key has a date in the future, or before 1970: check the clock")
