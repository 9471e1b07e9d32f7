"""The exception of every notification channel."""

from watermarking.errors import LoraGuardError


class DeliveryError(LoraGuardError):
    """A notification cannot be sent. The message omits the URL, which may be a secret."""
