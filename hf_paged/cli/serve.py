"""`hf-paged serve`: the server's start and end."""

import argparse
import gc
import ipaddress
import signal
import socket
import sys

from hf_paged.cli.loading import adapters_of, in_commands_words, load_session
from hf_paged.errors import PagedError
from hf_paged.patches.model.adapters import BASE
from hf_paged.server.startup import KEY_VARIABLE, check_installed, find_key


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 after a signal, and with 2 if it cannot start."""
    try:
        check_installed()
        from hf_paged.server.app import build_app
        from hf_paged.server.connections import BoundedServer

        if arguments.max_queue < 1 or arguments.shutdown_seconds < 0:
            raise ValueError("--max-queue must be at least 1, and --shutdown-seconds at least 0")
        key, adapters = find_key(arguments.api_key), adapters_of(arguments)
        listener = _bind(arguments.host, arguments.port)  # before the model loads, which may take minutes
        host, port = listener.getsockname()[:2]
        template = arguments.chat_template.read_text("utf-8-sig") if arguments.chat_template else None
        session = load_session(arguments, progress=False, prefix_cache=not arguments.no_prefix_cache)
        if template is not None:
            session.set_chat_template(template)
        session.warm_up()
        base_adapter = None if not adapters else "default" if "default" in adapters else BASE
        app = build_app(session, arguments.name or arguments.model, key, arguments.max_queue, base_adapter, host)
    except (PagedError, OSError, ImportError, ValueError, RuntimeError) as error:
        _tell(f"cannot serve {arguments.model!r}: {in_commands_words(error)}")
        return 2
    if key is None and not ipaddress.ip_address(host).is_loopback:
        _tell(f"warning: anyone who can reach {host} can use this model. Set {KEY_VARIABLE}")
    gc.freeze()  # a full collection of all that is loaded would stall every stream
    server = BoundedServer(app, arguments.shutdown_seconds)
    for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises each again once it has ended
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    listener.listen(server.config.backlog)
    _tell(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    server.run([listener])
    gc.unfreeze()  # or some libraries would report their objects as leaked
    return 0


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((address[0], port))
    except (OSError, OverflowError) as error:
        raise OSError(f"{host}, port {port}, cannot be opened ({error}). Choose another --host or --port") from None
    return listener


def _tell(message: str) -> None:
    print(f"hf-paged: {message}", file=sys.stderr, flush=True)
