"""Runs a Program on the cuda, emulator or cpu back end."""
