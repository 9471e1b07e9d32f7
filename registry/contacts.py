"""The addresses to which an owner's notifications are sent."""

from dataclasses import dataclass

from registry.database import Store
from registry.keys import KeyStore
from registry.vault import Vault
from watermarking.records import Record


class Webhook(Record):
    """Both fields are stored encrypted, since many services put a password in the URL."""

    url: str
    secret: str


class Contact(Record):
    email: str | None = None
    webhook: Webhook | None = None


@dataclass
class ContactStore(Store):
    _vault: Vault
    _keys: KeyStore

    def get_contact(self, owner_id: int) -> Contact:
        sql = "SELECT email, webhook FROM contacts WHERE owner_id = ?"
        email, ciphertext = self._db.execute(sql, [owner_id]).fetchone() or (None, None)
        plaintext = ciphertext and self._vault.decrypt(ciphertext, f"webhook/{owner_id}")
        return Contact(email=email, webhook=plaintext and Webhook.model_validate_json(plaintext))

    def set_contact(self, owner_id: int, contact: Contact) -> None:
        with self._db.write_transaction():
            ciphertext = None
            if contact.webhook:
                self._keys.prepare_vault()
                plaintext = contact.webhook.model_dump_json().encode()
                ciphertext = self._vault.encrypt(plaintext, f"webhook/{owner_id}")
            sql = "INSERT OR REPLACE INTO contacts (owner_id, email, webhook) VALUES (?, ?, ?)"
            self._db.execute(sql, [owner_id, contact.email, ciphertext])
