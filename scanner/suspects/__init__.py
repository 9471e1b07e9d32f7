"""Resolution of suspect arguments to files, a repo, images or an endpoint."""
