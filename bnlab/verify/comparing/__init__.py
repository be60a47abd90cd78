"""Comparing arrays: reading them, measuring how they differ, and saying where."""
