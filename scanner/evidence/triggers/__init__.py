"""One module for each `TriggerPart.kind`, with `observe_triggers` and `verify_outputs`."""
