"""Text models, and the word pool that their triggers are drawn from."""
