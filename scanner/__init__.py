"""The Hub scanner, its evidence, the portal and the command line."""
