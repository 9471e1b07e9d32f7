"""The scan pipeline: crawler, fetcher, weight stage and trigger stage."""
