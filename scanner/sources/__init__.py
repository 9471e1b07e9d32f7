"""Model hosts behind one interface, `ModelSource`. `factory.create_source` selects the host."""
