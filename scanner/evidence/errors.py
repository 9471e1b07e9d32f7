"""The exceptions of evidence export and verification."""

from watermarking.errors import LoraGuardError


class EvidenceError(LoraGuardError):
    """Evidence cannot be exported or verified."""


class ExportRejectedError(EvidenceError):
    """An export stopped before it disclosed a packet. The option `override` would force it."""

    def __init__(self, reason: str, override: str | None = None) -> None:
        hint = f"; {override} exports the evidence anyway" if override else ""
        super().__init__(f"{reason}. No packet was disclosed{hint}")


class FalseClaimError(EvidenceError):
    """A bundle is malformed, or verification refutes its signature or one of its statements."""


class TimestampError(EvidenceError):
    """An authority returned no timestamp, or a timestamp is invalid or untrusted."""
