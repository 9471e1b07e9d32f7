"""Full checkpoints that an adapter may have been merged into."""
