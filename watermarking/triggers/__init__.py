"""Training and testing triggers. The entry point is `methods.select_trigger_method`."""
