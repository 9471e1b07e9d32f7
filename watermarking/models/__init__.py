"""Base models, and running them under any mix of adapters."""
