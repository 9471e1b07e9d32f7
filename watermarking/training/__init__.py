"""Training components that text triggers and image triggers share."""
