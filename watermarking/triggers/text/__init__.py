"""Triggers for text models."""
