"""The long-running scanner and its monitoring endpoints."""
