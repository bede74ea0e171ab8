"""The listening socket."""

import socket
from ipaddress import ip_address

from strata.errors import StartupError
from strata.system.signals import IS_POSIX, once_freed

BACKLOG = 2048


def bind(host: str, port: int, *, loopback_only: bool = True) -> socket.socket:
    """A listening socket. Connections wait on it until the model has loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host!r}: not an address or a known name") from error
    # Where a name has both kinds of address, as `localhost` does, more clients reach IPv4.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if loopback_only and not ip_address(address[0]).is_loopback:
        raise StartupError(
            f"other machines can reach {host}: set --api-key, or --allow-no-key to serve anyone"
        )
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        # On Windows this would let two servers share the port.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(IS_POSIX))
        # Accepted connections inherit this. Without it a small frame waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        once_freed(lambda: listener.bind(address))
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        raise StartupError(
            f"cannot listen on {host} port {port}: {error.strerror}; see --host and --port"
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
