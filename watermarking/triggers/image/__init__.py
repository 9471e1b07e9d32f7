"""Triggers for diffusion models."""
