"""Thin commands, which import slow libraries only when they run."""
