"""Diffusion pipelines. A new model family is one class in `families`."""
