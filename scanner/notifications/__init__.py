"""Notifications to owners, by webhook and by e-mail."""
