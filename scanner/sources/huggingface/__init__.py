"""The `ModelSource` for the Hugging Face Hub, and for any server with its API."""
