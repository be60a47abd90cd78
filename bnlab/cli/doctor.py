from bnlab.cli import JsonOption, finish


def command(as_json: JsonOption = False) -> None:
    """Run a small kernel on each back end, say which work, and how to get the rest."""
    from bnlab.doctor import diagnose

    finish(diagnose(), as_json)
