"""Loopback ports that stay free until they are used."""

import random
import socket

# Below the local broker's ports, and below those the kernel lends to outgoing connections.
PORTS = range(10000, 20000)

_random = random.SystemRandom()
_reservations = []


def free_port():
    """A TCP port that no other caller, in any process, gets while this process lives.

    The UDP port of the same number is kept bound as the reservation.
    """
    for port in _random.sample(PORTS, 500):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise RuntimeError("no free port on loopback")
