"""The conformance suite: its cases, running them on someone's BatchNorm, and the verdict."""
