"""Owners and their credentials. Tokens and sessions are stored only as hashes."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from registry.database import MAX_ROW_ID, RegistryError, Store, format_timestamp, parse_rows

MAX_OWNER_NAME_LENGTH = 200
SESSION_LIFETIME = timedelta(hours=12)


@dataclass(frozen=True)
class Owner:
    id: int
    name: str


@dataclass(frozen=True)
class IssuedToken:
    id: int
    owner: str
    issued_at: datetime
    is_revoked: bool


class AccountStore(Store):
    def get_or_create(self, name: str) -> Owner:
        """Return the owner called `name`, creating the account if it does not exist."""
        name = name.strip()
        if not name or len(name) > MAX_OWNER_NAME_LENGTH or not name.isprintable():
            raise RegistryError(
                f"an owner's name needs 1 to {MAX_OWNER_NAME_LENGTH} printable characters"
            )
        sql = "INSERT OR IGNORE INTO owners (name, created_at) VALUES (?, ?)"
        self._db.execute(sql, [name, format_timestamp()])
        row = self._db.execute("SELECT id, name FROM owners WHERE name = ?", [name]).fetchone()
        return Owner(*row)

    def issue_token(self, name: str) -> tuple[int, str]:
        """Create a token for the owner `name`. Return its id and its text, which is not stored."""
        token = f"lg_{secrets.token_urlsafe(32)}"
        sql = "INSERT INTO tokens (owner_id, hash, issued_at) VALUES (?, ?, ?)"
        with self._db.write_transaction():
            parameters = self.get_or_create(name).id, _hash_secret(token), format_timestamp()
            return self._db.execute(sql, parameters).lastrowid or 0, token

    def list_tokens(self) -> list[IssuedToken]:
        sql = """SELECT tokens.id, name, issued_at, revoked_at NOTNULL FROM tokens
            JOIN owners ON owners.id = owner_id ORDER BY tokens.id"""
        return parse_rows(IssuedToken, self._db.execute(sql))

    def revoke_token(self, token_id: int) -> None:
        """Revoke a token, and with it every session that it began."""
        sql = "UPDATE tokens SET revoked_at = coalesce(revoked_at, ?) WHERE id = ?"
        parameters = [format_timestamp(), token_id]
        if abs(token_id) > MAX_ROW_ID or not self._db.execute(sql, parameters).rowcount:
            raise RegistryError(f"there is no token with the id {token_id}")

    def find_by_token(self, token: str) -> Owner | None:
        return self._find_owner("hash = ?", [_hash_secret(token)])

    def find_by_session(self, session: str) -> Owner | None:
        where = "tokens.id = (SELECT token_id FROM sessions WHERE hash = ? AND expires_at > ?)"
        return self._find_owner(where, [_hash_secret(session), format_timestamp()])

    def begin_session(self, token: str) -> str | None:
        """Return the secret of a new session, or None if `token` is invalid."""
        if self.find_by_token(token) is None:
            return None
        session = secrets.token_urlsafe(32)
        expires_at = format_timestamp(datetime.now(UTC) + SESSION_LIFETIME)
        with self._db.write_transaction():
            self._db.execute("DELETE FROM sessions WHERE expires_at <= ?", [format_timestamp()])
            sql = "INSERT INTO sessions SELECT ?, id, ? FROM tokens WHERE hash = ?"
            self._db.execute(sql, [_hash_secret(session), expires_at, _hash_secret(token)])
        return session

    def end_session(self, session: str) -> None:
        self._db.execute("DELETE FROM sessions WHERE hash = ?", [_hash_secret(session)])

    def _find_owner(self, where: str, parameters: list[str]) -> Owner | None:
        row = self._db.execute(
            f"""SELECT owners.id, name FROM tokens JOIN owners ON owners.id = owner_id
            WHERE revoked_at IS NULL AND {where}""",  # noqa: S608 - `where` is always a literal.
            parameters,
        ).fetchone()
        return row and Owner(*row)


def _hash_secret(secret: str) -> str:
    """Hash with SHA-256. `secret` has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
