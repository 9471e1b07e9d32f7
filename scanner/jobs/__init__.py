"""Background jobs of the portal."""
