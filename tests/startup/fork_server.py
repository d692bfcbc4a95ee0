"""Runs a Python's program in a fork of a process that has imported torch already, which saves about two seconds.

`run` in tests/support.py switches this on. The Python that was started stays as a client: it gives its arguments,
variables and streams to the fork, passes signals on, and ends as the fork ends. The fork starts with no torch in
sys.modules. Its `import torch` takes the loaded modules and then loads torch-npu, as a real import does.

A fork is not in its client's process tree. So a test of that tree, or of a process's memory, must pass `fork=False`.
"""

import atexit
import gc
import importlib
import importlib.machinery
import marshal
import os
import resource
import runpy
import select
import signal
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path

FOLDER = "NPU_TTS_TEST_FORK_FOLDER"  # it holds the sockets, and its name starts with the id of pytest's process
_LISTENER = "NPU_TTS_TEST_FORK_LISTENER"
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_PRELOADED = "torch", "torch.distributed.tensor"  # torch-npu imports the second
# Other values of these variables need another server.
_READ_AT_START = "LD_", "MALLOC_", "THP_", "OMP_", "TORCH_", "PYTHON", "LANG", "LC_"
_NEVER_FORKED = {"dry-run", "pip", "build"}  # these need no torch
_HIDDEN = "<frozen fork_server>"  # the file of our frames, which the dry run would otherwise take for the user's
_MOST_BYTES = 1 << 17  # of a request
_succeeded = []


def start():
    if _LISTENER in os.environ:
        _serve(socket.socket(fileno=int(os.environ.pop(_LISTENER))))
    elif "serve" in sys.orig_argv:  # a server and its supervisor look after their tree of processes
        del os.environ[FOLDER]
    elif _is_a_plain_start() and (connection := _connect()):
        _be_the_client(connection)


def _program():
    """The interpreter's own arguments. In a plain start they are a script, or -m or -c with its value."""
    words = sys.orig_argv[1 : -len(sys.argv) + 1 or None]
    return words[2:] if words[:2] == ["-X", "faulthandler"] else words


def _is_a_plain_start():
    torch = importlib.machinery.PathFinder.find_spec("torch")
    return (
        not _NEVER_FORKED & {*sys.orig_argv}
        and _program()[:1] == sys.argv[:1] != ["-"]
        and sorted(each.name for each in Path("/proc/self/fd").iterdir()) == [*"0123"]  # the last is this listing
        and not any(map(os.isatty, range(3)))
        and ((torch and torch.origin) or "").startswith(sys.prefix)
    )


def _connect():
    """Returns None if this Python should run its program by itself. A server pays only from its second use on."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_START)}
    for name in ("PYTHONPATH", "PYTHONSAFEPATH", _AUTOLOAD):
        variables.pop(name, None)
    os.umask(umask := os.umask(0))
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    kind = sys.prefix, sorted(variables.items()), os.getuid(), umask, limits, Path("/proc/self/ns/net").readlink()
    address = f"{os.environ[FOLDER]}/{zlib.crc32(ascii(kind).encode())}"
    with suppress(OSError), Path(f"{address}.seen").open("x"):
        return None
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        _start_server(listener)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return connection.close() if connection.connect_ex(address) else connection


def _start_server(listener):
    import subprocess

    variables = {"PYTHONPATH": str(Path(__file__).parent), _LISTENER: str(listener.fileno()), _AUTOLOAD: "0"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    command = ["setsid", "--fork", sys.executable, "-m", "fork_server"]  # sitecustomize calls `start` before that
    subprocess.run(command, env=os.environ | variables, cwd="/", pass_fds=[listener.fileno()], check=True, **streams)


def _be_the_client(connection):
    request = _program(), sys.argv, sys.orig_argv, sys.path, dict(os.environ), str(Path.cwd()), os.getppid()
    if len(message := marshal.dumps(request)) > _MOST_BYTES:
        return connection.close()
    socket.send_fds(connection, [message], [0, 1, 2])
    fork = int(connection.recv(32))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(fork, number))
    if (code := int(connection.recv(32))) < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _serve(listener):
    """It returns only in a fork. The server ends when pytest does."""
    atexit.register(_leave)  # it is the first, so it runs last
    pytest = os.pidfd_open(int(Path(os.environ[FOLDER]).name.partition("-")[0]))
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    clients = {}  # a connection and its fork, by a descriptor that becomes readable when the fork ends

    def watched():
        return [pytest, listener, *clients, *(connection for connection, _ in clients.values())]

    while pytest not in (ready := select.select(watched(), [], [])[0]):
        for ended, (connection, fork) in [*clients.items()]:
            if ended in ready or connection in ready:
                if ended not in ready:  # its client was killed
                    os.killpg(fork, signal.SIGKILL)
                with suppress(OSError), connection:
                    connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
                os.close(ended)
                del clients[ended]
        if listener in ready:
            connection = listener.accept()[0]
            message, streams, *_ = socket.recv_fds(connection, _MOST_BYTES, 3)
            if not message:
                connection.close()
                continue
            if not (fork := os.fork()):
                for each in (listener, connection, *(c for c, _ in clients.values())):
                    each.close()
                return _take_over(streams, *marshal.loads(message))
            for each in streams:
                os.close(each)
            with suppress(OSError):
                os.setpgid(fork, fork)
                connection.send(b"%d" % fork)
            clients[os.pidfd_open(fork)] = connection, fork
    for _, fork in clients.values():
        os.killpg(fork, signal.SIGKILL)
    os._exit(0)


class _LoadedTorch:
    """Takes torch's modules out of sys.modules, and puts them back when the program imports torch."""

    def __init__(self):
        names = [name for name in sys.modules if name.partition(".")[0] == "torch"]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._spec = self._modules["torch"].__spec__

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.ModuleSpec(name, self, origin=self._spec.origin)
        spec.submodule_search_locations = self._spec.submodule_search_locations
        return spec

    def create_module(self, spec):
        return self._modules["torch"]

    def exec_module(self, torch):
        torch.__spec__ = self._spec
        sys.modules.update(self._modules)
        torch.default_generator.seed()
        if torch._is_device_backend_autoload_enabled():
            torch._import_device_backends()

    exec_module.__code__ = exec_module.__code__.replace(co_filename=_HIDDEN)


def _leave():
    """Skips the interpreter's last step, in which a fork would copy all the server's pages only to free them."""
    if _succeeded:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def _take_over(streams, program, argv, orig_argv, path, variables, folder, parent):
    """Makes this fork look like its client. The interpreter then goes on to `main`, as it would to a module."""
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    os.getppid = lambda: parent
    sys.argv, sys.orig_argv = argv, orig_argv
    sys.meta_path.insert(0, _LoadedTorch())
    sys.modules["numpy"].random.seed()
    if "faulthandler" in orig_argv[:3]:
        importlib.import_module("faulthandler").enable()
    run_module, scope = runpy._run_module_as_main, vars(sys.modules["__main__"])
    first = {"-m": folder, "-c": ""}.get(argv[0], str(Path(argv[0]).resolve().parent))

    def main(*_):
        sys.path[:] = path
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")  # under the dry run, this is the dry run's
        sys.path[:0] = [] if variables.get("PYTHONSAFEPATH") else [first]
        try:
            if argv[0] == "-m":
                run_module(program[1])
            elif argv[0] == "-c":
                exec(compile(program[1], "<string>", "exec"), scope)
            else:
                scope["__file__"] = str(script := Path(folder, argv[0]))
                exec(compile(script.read_bytes(), script, "exec"), scope)
        except SystemExit as ending:
            if ending.code:
                raise
        _succeeded.append(True)

    main.__code__ = main.__code__.replace(co_filename=_HIDDEN)
    runpy._run_module_as_main = main
