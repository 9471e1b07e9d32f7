"""A local server with the API of the Hugging Face Hub, for the demo, tests and trial runs."""
