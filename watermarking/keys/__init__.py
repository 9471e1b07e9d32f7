"""Keys: the file format, derivations from the secret, and commitments. No torch."""
