"""From operators to a Program: source text, buffers and launches."""
