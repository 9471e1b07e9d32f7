"""The tests that run no model: the tag and similarity."""
