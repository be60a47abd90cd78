"""Which back ends there are, and which of them work here."""


def cuda_backend() -> str:
    return "emulator"
