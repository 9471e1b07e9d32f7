"""The demo and the local Hub, which run the full product with no external service."""
