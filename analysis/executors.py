"""Where the files of many ranks are read: any `concurrent.futures` executor will do."""

from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager

from .errors import InputError

CONNECT_TIMEOUT_S = 10


@contextmanager
def local_processes(most: int) -> Iterator[Executor]:
    """A process for each core. Unlike the standard library's, loky's neither fork threads nor rerun a script."""
    import loky

    executor = loky.ProcessPoolExecutor(min(most, loky.cpu_count()))
    try:
        yield executor
    except BrokenExecutor as error:
        raise InputError("a reading process died, most likely for want of memory; set LOKY_MAX_CPU_COUNT") from error
    finally:
        executor.shutdown(kill_workers=True)


@contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    """The workers of a running Dask scheduler. They need profile-run, and the traces at the same paths."""
    try:
        import distributed
    except ImportError:
        raise InputError("reading on a cluster needs Dask: pip install 'profile-run[dask]'") from None
    try:
        distributed.comm.resolve_address(address)  # a client that fails on the address itself hangs as it closes
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{address}: no Dask scheduler answers there ({error})") from error
    with client:
        try:
            client.wait_for_workers(1, CONNECT_TIMEOUT_S)
        except TimeoutError:
            raise InputError(f"{address}: the Dask scheduler has no workers") from None
        try:
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise InputError(f"{address}: Dask workers died reading a file, most likely for want of memory") from error
