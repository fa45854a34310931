"""Real parts for the tests, the chaos soak and the benchmarks. Nothing here needs pytest."""

from .brokers import NatsCluster, NatsServer
from .otlp import OtlpReceiver
from .ports import free_port
from .postgres import PostgresServer
from .proxy import Proxy
from .waiting import eventually, wait_until

__all__ = [
    "NatsCluster",
    "NatsServer",
    "OtlpReceiver",
    "PostgresServer",
    "Proxy",
    "eventually",
    "free_port",
    "wait_until",
]
