"""Worker pools that run trigger tests, in this process or on Ray."""
