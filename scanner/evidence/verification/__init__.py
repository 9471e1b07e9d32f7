"""Verification of a bundle by a third party. `checker.check_bundle` lists the steps in order."""
