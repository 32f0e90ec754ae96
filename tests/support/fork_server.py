"""This program imports the modules that its arguments name, then forks for each request on its standard input.

The fork takes on the request's files, folder and environment, runs its command as `python` would, and exits through
the interpreter's own shutdown. `forking.py` is the client.
"""

import gc
import io
import os
import pickle
import runpy
import socket
import sys
from types import ModuleType


def serve(client):
    """Return in each new process, with its request. The server itself exits when the client has gone."""
    while True:
        message, files, _, _ = socket.recv_fds(client, 1 << 20, 3)
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        to_child, to_server = socket.socketpair()
        if (parent := os.fork()) == 0:
            if os.fork():
                os._exit(0)  # the client adopts the orphan
            if request["start_new_session"]:
                os.setsid()
            with client, to_child, to_server:
                to_server.send(b"%d" % os.getpid())
                to_server.recv(1)  # wait to be adopted
            for number, file in enumerate(files):
                os.dup2(file, number)
                os.close(file)
            return request
        for file in to_server.detach(), *files:
            os.close(file)
        os.waitpid(parent, 0)
        with to_child:
            client.send(to_child.recv(32))
            to_child.send(b".")


def reopen_streams(unbuffered):
    """Python chooses a stream's buffering by the kind of file, as it starts."""
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old, is_raw = getattr(sys, name), unbuffered and number > 0
        file = open(number, "wb" if number else "rb", buffering=0 if is_raw else -1, closefd=False)  # noqa: SIM115
        getattr(file, "raw", file).name = old.name
        by_line = not unbuffered and (name == "stderr" or file.isatty())
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", line_buffering=by_line, write_through=unbuffered)
        new.mode = old.mode
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    unbuffered = request["arguments"][0] == "-u"
    reopen_streams(unbuffered)
    first, *rest = request["arguments"][unbuffered:]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv, sys.path[0] = rest, request["cwd"]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))  # noqa: PTH120
        main.__file__ = first
        with io.open_code(first) as script:
            code = compile(script.read(), first, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    for module in sys.argv[1:]:
        exec(f"from {module} import *", {})
    gc.freeze()  # or each collection would copy the server's pages
    gc.enable()
    run(serve(socket.socket(fileno=os.dup(0))))
