"""The child process: answers requests from child.py until its input closes."""

import os
import resource
import sys
from importlib import import_module

from bnlab.errors import BnlabError
from bnlab.runtime.process import connect_to_parent


def serve(backend: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests, send = connect_to_parent()
    runner = import_module(f"bnlab.kernel.on_{backend}")
    for function, *arguments in requests:
        try:
            reply = getattr(runner, function)(*arguments)
        except BnlabError as error:
            reply = error
        send(reply)
        if getattr(reply, "spoilt", False):
            os._exit(0)  # an orderly exit would wait for a kernel that never ends
        del arguments, reply


if __name__ == "__main__":
    serve(sys.argv[1])
