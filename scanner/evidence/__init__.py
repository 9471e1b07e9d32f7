"""Evidence bundles: their export, the page and notices rendered from them, and verification."""
