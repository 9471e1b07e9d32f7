"""Attacks that try to remove a mark from an adapter, and the audit that runs them."""
