"""The in-memory form of an adapter, its algebra, and its coverage of a key's modules."""
