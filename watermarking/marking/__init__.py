"""The embed use case, which the CLI, the portal and the Python API share."""
