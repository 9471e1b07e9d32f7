"""Owners, keys, candidates, results and matches. All of the project's SQL, and no torch."""
