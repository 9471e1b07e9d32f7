"""The HTML pages: sign-in, keys and their scan coverage, matches, and notifications."""

import secrets
from typing import get_args

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from starlette.datastructures import FormData, UploadFile

from registry.database import MAX_ROW_ID, PAGE_SIZE
from registry.matches import MatchStatus
from registry.progress import UnreadKind
from registry.works import Work
from scanner.evidence import planning
from scanner.evidence.planning import ExportOptions
from scanner.portal import api, authentication
from scanner.portal.account import Account
from scanner.portal.authentication import Cursor, Form, SessionAccount, UploadedForm
from scanner.portal.registration import Registration
from scanner.rendering import render_template
from watermarking.keys.keyfile import parse_key

router = APIRouter()

_DISCLOSURES = (
    planning.KEY_DISCLOSURE,
    planning.TRIGGERS_DISCLOSURE,
    planning.CARRIERS_DISCLOSURE,
    planning.DETAILS_DISCLOSURE,
)


def render_portal_page(
    request: Request, name: str, /, status_code: int = 200, **values: object
) -> HTMLResponse:
    """Render `templates/portal/<name>.html` with `values` and those that every page uses."""
    defaults = {
        "owner": getattr(request.state, "owner", None),
        "csrf_token": authentication.compute_csrf_token(authentication.get_cookie(request)),
        "url": request.url,
        "page_size": PAGE_SIZE,
    }
    return HTMLResponse(render_template(f"portal/{name}.html", **defaults | values), status_code)


def redirect_to(path: str) -> RedirectResponse:
    """Redirect with status 303, so that the browser follows a POST with a GET."""
    return RedirectResponse(path, 303)


@router.get("/portal.css")
async def get_stylesheet() -> Response:
    headers = {"Cache-Control": "max-age=3600"}
    return Response(render_template("portal/portal.css"), headers=headers, media_type="text/css")


@router.get("/sign-in")
def show_sign_in_form(request: Request) -> Response:
    cookie = authentication.get_cookie(request) or secrets.token_urlsafe(32)
    csrf_token = authentication.compute_csrf_token(cookie)
    response = render_portal_page(request, "sign_in", csrf_token=csrf_token)
    return authentication.set_cookie(request, response, cookie)


@router.post("/sign-in")
def start_session(request: Request, form: Form) -> Response:
    owners = authentication.get_portal(request).registry.owners
    token = str(form.get("token", "")).strip()
    session = authentication.authenticate_token(request, token, owners.begin_session)
    return authentication.set_cookie(request, redirect_to("/"), session)


@router.post("/sign-out")
def end_session(request: Request, account: SessionAccount, _: Form) -> Response:
    account.portal.registry.owners.end_session(authentication.get_cookie(request))
    return authentication.set_cookie(request, redirect_to("/sign-in"), "")


@router.get("/keys")
def list_keys(request: Request, account: SessionAccount) -> Response:
    return render_portal_page(
        request,
        "keys",
        keys=account.list_keys(),
        quota=account.settings.key_quota,
        scanned_until=account.get_scanned_until(),
    )


@router.get("/keys/new")
def show_registration_form(request: Request, account: SessionAccount) -> Response:
    return render_portal_page(
        request,
        "register",
        disclosures=_DISCLOSURES,
        upload_mib=account.settings.upload_mib,
        origin=account.settings.portal_url or str(request.base_url).rstrip("/"),
    )


@router.post("/keys")
def register_key(account: SessionAccount, form: UploadedForm) -> Response:
    upload = form.get("key")
    if not isinstance(upload, UploadFile):
        raise HTTPException(400, "select a key file")
    key = parse_key(upload.file.read(), "the file")
    # Blank fields are left unset, so that registering a new release keeps the stored metadata.
    work = Work.model_validate(_parse_work(form).model_dump(exclude_defaults=True))
    key_id = account.register_key(Registration(key=key, work=work, allow=_parse_allow_list(form)))
    return redirect_to(f"/keys/{key_id}")


@router.get("/keys/{key_id}")
def show_key(request: Request, account: SessionAccount, key_id: str) -> Response:
    return render_portal_page(request, "key", **account.get_key(key_id))


@router.post("/keys/{key_id}")
def update_key(account: SessionAccount, form: Form, key_id: str) -> Response:
    account.update_key(key_id, _parse_work(form), _parse_allow_list(form))
    return redirect_to(f"/keys/{key_id}?saved")


@router.post("/keys/{key_id}/delete")
def delete_key(account: SessionAccount, form: Form, key_id: str) -> Response:
    account.get_key_summary(key_id)
    if "confirm" not in form:
        raise HTTPException(400, "select the checkbox to confirm that the key should be deleted")
    account.delete_key(key_id)
    return redirect_to("/keys")


@router.get("/keys/{key_id}/tests")
def list_tests(
    request: Request,
    account: SessionAccount,
    key_id: str,
    unfinished: bool = False,
    before: Cursor = MAX_ROW_ID,
) -> Response:
    key = account.get_key_summary(key_id)
    files = account.list_tests(key_id, unfinished, before)
    return render_portal_page(request, "tests", key=key, files=files, unfinished=unfinished)


@router.get("/unread")
def list_unread_files(
    request: Request,
    account: SessionAccount,
    kind: UnreadKind = "unfetched",
    before: Cursor = MAX_ROW_ID,
) -> Response:
    files = account.list_unread_files(kind, before)
    counts = account.count_skipped_files()
    return render_portal_page(request, "unread", files=files, kind=kind, skipped_counts=counts)


@router.get("/")
def list_matches(
    request: Request,
    account: SessionAccount,
    status: MatchStatus = "new",
    allowed: bool = False,
    before: Cursor = MAX_ROW_ID,
) -> Response:
    return render_portal_page(
        request,
        "matches",
        matches=account.list_matches(status, allowed, before),
        keys={key["id"]: key for key in account.list_keys()},
        status=status,
        statuses=get_args(MatchStatus),
        allowed=allowed,
        scanned_until=account.get_scanned_until(),
    )


@router.get("/matches/{match_id}")
def show_match(request: Request, account: SessionAccount, match_id: int) -> Response:
    details, is_conclusive = account.get_match(match_id)
    key = account.get_key_summary(details["match"]["key_id"])
    return render_portal_page(request, "match", key=key, is_conclusive=is_conclusive, **details)


@router.post("/matches/{match_id}")
def update_match(account: SessionAccount, form: Form, match_id: int) -> Response:
    update = api.MatchUpdate.model_validate({"status": form.get("status")})
    account.set_match_status(match_id, update.status)
    return redirect_to(f"/matches/{match_id}")


@router.get("/matches/{match_id}/export")
def show_export_form(
    request: Request, account: SessionAccount, match_id: int, triggers_only: bool = False
) -> Response:
    plan = account.preview_export(match_id, triggers_only)
    return render_portal_page(
        request, "export", match_id=match_id, plan=plan, triggers_only=triggers_only
    )


@router.post("/matches/{match_id}/export")
def start_export(account: SessionAccount, form: Form, match_id: int) -> Response:
    if "confirm" not in form:
        raise HTTPException(400, "select the checkbox to confirm that a packet may be disclosed")
    options = ExportOptions(**{name: name in form for name in ExportOptions.model_fields})
    account.start_export(match_id, options)
    return redirect_to(f"/matches/{match_id}")


@router.get("/matches/{match_id}/files/{name:path}")
def get_file(account: SessionAccount, match_id: int, name: str) -> Response:
    return api.get_file(account, match_id, name)


@router.get("/notifications")
def show_notifications(request: Request, account: SessionAccount) -> Response:
    return _render_notifications(request, account, None)


@router.post("/notifications/email")
def set_email(account: SessionAccount, form: Form) -> Response:
    account.set_email(str(form.get("address", "")).strip())
    return redirect_to("/notifications")


@router.post("/notifications/webhook")
def set_webhook(request: Request, account: SessionAccount, form: Form) -> Response:
    secret = account.set_webhook(str(form.get("address", "")).strip())
    return _render_notifications(request, account, secret)


def _render_notifications(request: Request, account: Account, secret: str | None) -> Response:
    has_mail_server = bool(account.settings.smtp_host)
    notifications = account.get_notifications()
    return render_portal_page(
        request, "notifications", secret=secret, has_mail_server=has_mail_server, **notifications
    )


def _parse_work(form: FormData) -> Work:
    parents = [line for line in str(form.get("parents", "")).splitlines() if line.strip()]
    fields = {name: form.get(name, "") for name in ("title", "url", "licence")}
    return Work.model_validate(fields | {"parents": parents})


def _parse_allow_list(form: FormData) -> tuple[str, ...]:
    return tuple(str(form.get("allow", "")).replace(",", " ").split())
