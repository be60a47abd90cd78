"""The child process: answers requests from child.py until its input closes."""

import os
import pickle
import resource
import sys
from importlib import import_module

from bnlab.errors import BnlabError


def serve(backend: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that is printed may get among the replies
    runner = import_module(f"bnlab.kernel.on_{backend}")
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, *arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(runner, function)(*arguments)
        except BnlabError as error:
            reply = error
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        if getattr(reply, "spoilt", False):
            os._exit(0)  # an orderly exit would wait for a kernel that never ends
        del arguments, reply


if __name__ == "__main__":
    serve(sys.argv[1])
