"""The JSON API at `/api/v1`, which offers every operation of the pages."""

from fastapi import APIRouter
from fastapi.responses import FileResponse

from registry.database import MAX_ROW_ID
from registry.matches import MatchStatus
from registry.progress import UnreadKind
from registry.works import Work
from scanner.evidence.pages import NOTICE_FILES, PAGE_FILE
from scanner.evidence.planning import ExportOptions
from scanner.portal.authentication import Cursor, TokenAccount, UploadedBody
from scanner.portal.registration import Registration
from scanner.schemas import JsonObject
from watermarking.records import Record

_EVIDENCE_POLICY = (
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
)

router = APIRouter(prefix="/api/v1")


class _RequestBody(Record, defer_build=False):
    """Built at import, since FastAPI warns about a body model whose build is deferred."""


class KeyUpdate(_RequestBody):
    work: Work = Work()
    allow: tuple[str, ...] | None = None


class MatchUpdate(_RequestBody):
    status: MatchStatus


class AddressUpdate(_RequestBody):
    address: str
    """An empty string removes the address."""


@router.get("/account")
def get_account(account: TokenAccount) -> JsonObject:
    return {
        "owner": account.owner.name,
        "scanned_to": account.get_scanned_until(),
        "key_quota": account.settings.key_quota,
        "upload_mib": account.settings.upload_mib,
    }


@router.get("/keys")
def list_keys(account: TokenAccount) -> list[JsonObject]:
    return account.list_keys()


@router.post("/keys", status_code=201)
def register_key(account: TokenAccount, body: UploadedBody) -> JsonObject:
    return account.get_key(account.register_key(Registration.model_validate_json(body)))


@router.get("/keys/{key_id}")
def get_key(account: TokenAccount, key_id: str) -> JsonObject:
    return account.get_key(key_id)


@router.patch("/keys/{key_id}")
def update_key(account: TokenAccount, key_id: str, update: KeyUpdate) -> JsonObject:
    account.update_key(key_id, update.work, update.allow)
    return account.get_key(key_id)


@router.delete("/keys/{key_id}", status_code=204)
def delete_key(account: TokenAccount, key_id: str) -> None:
    account.delete_key(key_id)


@router.get("/keys/{key_id}/tests")
def list_tests(
    account: TokenAccount, key_id: str, unfinished: bool = False, before: Cursor = MAX_ROW_ID
) -> list[JsonObject]:
    return account.list_tests(key_id, unfinished, before)


@router.get("/unread")
def list_unread_files(
    account: TokenAccount, kind: UnreadKind = "unfetched", before: Cursor = MAX_ROW_ID
) -> list[JsonObject]:
    return account.list_unread_files(kind, before)


@router.get("/unread/counts")
def count_skipped_files(account: TokenAccount) -> dict[str, int]:
    return account.count_skipped_files()


@router.get("/matches")
def list_matches(
    account: TokenAccount,
    status: MatchStatus = "new",
    allowed: bool = False,
    before: Cursor = MAX_ROW_ID,
) -> list[JsonObject]:
    return account.list_matches(status, allowed, before)


@router.get("/matches/{match_id}")
def get_match(account: TokenAccount, match_id: int) -> JsonObject:
    return account.get_match(match_id).details


@router.patch("/matches/{match_id}")
def update_match(account: TokenAccount, match_id: int, update: MatchUpdate) -> JsonObject:
    account.set_match_status(match_id, update.status)
    return account.get_match(match_id).details


@router.get("/matches/{match_id}/export")
def preview_export(account: TokenAccount, match_id: int, triggers_only: bool = False) -> JsonObject:
    return account.preview_export(match_id, triggers_only)


@router.post("/matches/{match_id}/export", status_code=202)
def start_export(
    account: TokenAccount, match_id: int, options: ExportOptions | None = None
) -> JsonObject:
    account.start_export(match_id, options or ExportOptions())
    return account.get_match(match_id).details


@router.get("/matches/{match_id}/files/{name:path}")
def get_file(account: TokenAccount, match_id: int, name: str) -> FileResponse:
    """Serve the evidence page and notices inline, and any untrusted file as an attachment."""
    path = account.get_file_path(match_id, name)
    if path.name == PAGE_FILE:
        return FileResponse(path, headers={"Content-Security-Policy": _EVIDENCE_POLICY})
    if path.name in NOTICE_FILES:
        return FileResponse(path, media_type="text/plain; charset=utf-8")
    return FileResponse(path, media_type="application/octet-stream", filename=path.name)


@router.get("/notifications")
def get_notifications(account: TokenAccount) -> JsonObject:
    return account.get_notifications()


@router.put("/notifications/email", status_code=204)
def set_email(account: TokenAccount, update: AddressUpdate) -> None:
    account.set_email(update.address)


@router.put("/notifications/webhook")
def set_webhook(account: TokenAccount, update: AddressUpdate) -> JsonObject:
    return {"secret": account.set_webhook(update.address)}
