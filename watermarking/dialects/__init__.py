"""Naming and scaling conventions of adapters. `reading.read_adapter` is the entry point."""
