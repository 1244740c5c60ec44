"""What a `client` argument may be."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from chunkflow.base.errors import ClusterError, UsageError
from chunkflow.base.hints import deferred
from chunkflow.base.workers import Executor
from chunkflow.io.paths import AnyPath

if TYPE_CHECKING:
    from distributed import Client, Security
else:
    Client = deferred("distributed:Client")

ClientChoice: TypeAlias = Client | str | None

# What workers cache lasts as long as its client, so one for an address is kept.
_clients: dict[tuple[int, str], "Client"] = {}
_inherited: list["Client"] = []
"""Those whose threads stayed in the parent of this process."""


class Connection:
    """A client, or in another process the address and certificates to make one with."""

    def __init__(self, client: "Client | str", security: "Security | None" = None) -> None:
        from distributed import Client

        self._security = security
        if isinstance(client, str):
            self._address, self._client = client.strip(), None
        elif isinstance(client, Client) and not client.asynchronous:
            _require_open(client)
            self._address, self._client = str(getattr(client.scheduler, "address", "")), client
            self._security = client.security
        else:
            raise UsageError(
                "client must be a distributed.Client that is not asynchronous, or a scheduler's "
                f"address, not {client!r:.80}."
            )
        self._process = None if self._client in _inherited else os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._address, self._security)

    def client(self) -> "Client":
        if self._client and self._process == os.getpid():
            _require_open(self._client)
            return self._client
        key = os.getpid(), self._address
        if key not in _clients or _clients[key].status != "running":
            _clients[key] = _connect(self._address, self._security)
        return _clients[key]

    def executor(self, paths: Sequence[AnyPath], budget: int, task_nbytes: int) -> Executor:
        """Return the executor of a job that reads and writes these paths."""
        from chunkflow.cluster.executor import Cluster
        from chunkflow.cluster.jobs import ClusterExecutor

        return ClusterExecutor(Cluster(self.client(), paths), budget, task_nbytes)


def _note_inherited() -> None:
    if client := getattr(sys.modules.get("distributed"), "Client", None):
        _inherited.extend(client._instances)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_inherited)


def open_clients() -> list["Client"]:
    """Return those that this process can wait for."""
    clients = list(
        getattr(getattr(sys.modules.get("distributed"), "Client", None), "_instances", ())
    )
    running = (c for c in clients if c.status == "running" and not c.asynchronous)
    return [client for client in running if client not in _inherited]


def connection_of(client: ClientChoice) -> Connection | None:
    return None if client is None else Connection(client)


def _require_open(client: "Client") -> None:
    if client.status != "running":
        raise ClusterError(f"The Dask client is {client.status}. Connect a new one.")


def _connect(address: str, security: "Security | None") -> "Client":
    from distributed import Client

    if not address:  # with no address, Dask would start a cluster of its own
        raise UsageError("The scheduler's address is empty. Give one like tcp://10.0.0.1:8786.")
    try:
        return Client(address, security=security, set_as_default=False)
    except (TypeError, RuntimeError) as error:
        if not any(word in str(error) for word in ("TLS", "encryption")):
            raise
        raise ClusterError(
            f"{address} does not fit Dask's settings for TLS ({error}). Give a "
            "distributed.Client that was made with security=."
        ) from error
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {address} ({error}). Check the address."
        ) from error
