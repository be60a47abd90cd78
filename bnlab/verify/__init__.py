"""Judging results: comparison, the conformance suite, diagnosis and audit."""
