"""A small Stable Diffusion pipeline and its style adapters, trained for the image demo."""
