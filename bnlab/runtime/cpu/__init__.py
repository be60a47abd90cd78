"""The cpu back end and its threads."""
