"""Trials, tail bounds and verdicts. No torch."""
