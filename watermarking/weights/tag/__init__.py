"""The weight tag: embedding it, and scoring a suspect for it."""
