"""Replaying batches on a Dask cluster. The scheduler keeps the run, and workers fetch it."""

import pickle
import queue
import secrets
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from simspt import __version__
from simspt.arrays import Array
from simspt.engine.batch import Responses, Wanted
from simspt.engine.plan import Plan
from simspt.engine.scenario import Change
from simspt.engine.tape import LANES
from simspt.errors import InputError, SimsptError
from simspt.graph.graph import Graph
from simspt.graph.sspt import read_sspt
from simspt.progress import announce

_CONNECT_S = 10
_PATIENCE_S = 60  # For a worker to replace the last one.
_POLL_S = 1
_PARTS_A_WORKER = 16
_LOST = "The cluster lost its scheduler or all its workers. Start them and run this again."


class Cluster:
    def __init__(self, address: str, graph: Graph, options: Mapping[str, Any]) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError("--scheduler needs Dask: pip install 'simspt[dask]'.") from None
        try:
            client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, and "
                "give the address that it prints."
            ) from error
        weakref.finalize(self, client.close)
        self._client, self._distributed = client, distributed
        if not client.nthreads():
            announce(f"Waiting for a worker. Start one with `dask worker {address}`.")
            client.wait_for_workers(1)
        with tempfile.TemporaryDirectory() as folder:
            graph.save(path := Path(folder, "run.sspt"))
            self._run = self._send(_Run(path.read_bytes(), options))

    def parts(self, plan: Plan, order: str, rows: Array) -> Iterator[tuple[Array, Responses]]:
        """Finished parts in any order. Each worker makes its own copy of `plan`."""
        if not len(rows):
            return
        batch = self._send(_Batch(plan.changes, plan.wanted, order))
        size = -(-len(rows) // (_PARTS_A_WORKER * max(len(self._client.nthreads()), 1)))
        size = size if size < LANES // 2 else -(-size // LANES) * LANES
        parts = [np.sort(part) for part in np.split(rows, range(size, len(rows), size))]
        futures = self._client.map(
            _evaluate, [self._run] * len(parts), [batch] * len(parts), parts, pure=False
        )
        try:
            for part, responses, evaluators in self._results(futures):
                plan.evaluators |= dict.fromkeys(evaluators)
                yield part, responses
        except (CancelledError, OSError, self._distributed.KilledWorker) as error:
            raise SimsptError(_LOST) from error
        finally:
            if self._client.status == "running":
                self._client.cancel(futures)

    def _results(self, futures: Sequence[Any]) -> Iterator[Any]:
        """As they come. Dask alone would wait for ever on a cluster with no workers left."""
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(finished.put)
        for _ in futures:
            future = self._awaiting(lambda: finished.get(timeout=_POLL_S))
            # A result that died with its worker is worked out again.
            yield self._awaiting(partial(future.result, timeout=_PATIENCE_S))

    def _awaiting(self, attempt: Callable[[], Any]) -> Any:
        worker_seen = time.monotonic()
        while time.monotonic() - worker_seen < _PATIENCE_S:
            with suppress(queue.Empty, TimeoutError):
                return attempt()
            if self._client.nthreads():
                worker_seen = time.monotonic()
        raise SimsptError(_LOST)

    def _send(self, parcel: object) -> Any:
        """As a task, which the scheduler can run again if the only worker that holds it dies.

        Scattered data would be lost then, and Dask drops the spare copies of a broadcast.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(pickle.loads, pickle.dumps(parcel), pure=False)


class _Batch:
    def __init__(self, changes: Sequence[Change], wanted: Wanted, order: str) -> None:
        self.name, self.changes, self.wanted, self.order = (
            secrets.token_hex(),
            changes,
            wanted,
            order,
        )


class _Run:
    """The run as a worker holds it. Only the file's bytes and the options travel."""

    def __init__(self, sspt: bytes, options: Mapping[str, Any], version: str = __version__) -> None:
        self._parcel = sspt, dict(options), version
        self._lock = threading.Lock()
        self._replays: dict[str, Any] = {}
        self._plan: tuple[str, Plan] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Run, self._parcel

    def evaluate(self, batch: _Batch, rows: Array) -> tuple[Array, Responses, list[str]]:
        with self._lock:  # A plan spreads each part over the worker's cores by itself.
            replay = self._replay(batch.order)
            if self._plan is None or self._plan[0] != batch.name:
                self._plan = batch.name, replay.plan(batch.changes, batch.wanted)
            plan = self._plan[1]
            return rows, plan.responses(rows), list(plan.evaluators)

    def _replay(self, order: str) -> Any:
        from simspt.engine.replay import Replay

        sspt, options, version = self._parcel
        if version != __version__:
            raise InputError(f"A worker has simspt {__version__}, not {version}. Install the same.")
        if order not in self._replays:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "run.sspt")).write_bytes(sspt)
                self._replays[order] = Replay(read_sspt(path), order=order, **options)
        return self._replays[order]


def _evaluate(run: _Run, batch: _Batch, rows: Array) -> tuple[Array, Responses, list[str]]:
    return run.evaluate(batch, rows)
