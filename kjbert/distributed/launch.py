"""Finds out whether mpiexec or srun started this process as one of several, and joins them."""

import importlib.metadata
import logging
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kjbert.distributed.group import ProcessGroup
from kjbert.errors import InputError
from kjbert.extras import require

# Each launcher's variable for the number of ranks. The first that is set counts, since mpiexec may
# itself run in a step of Slurm. SLURM_NTASKS is also set for a batch script, which runs only once.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_REMEDY = (
    "Use `srun --mpi=pmi2` or the library's own mpiexec, or name your site's library in "
    "MPI4PY_LIBMPI."
)
# What other ranks than 0 still log: warnings about their own machine, and their trials.
_LOGGED_BY_ALL = {
    "kjbert.runtime": logging.WARNING,
    "kjbert.kernels": logging.WARNING,
    "kjbert.studies.sweeps.scheduler": logging.INFO,
}


@contextmanager
def joined() -> Iterator[ProcessGroup]:
    """Yield the group of ranks that a launcher has started, or else a group of one.

    All ranks leave the block together and with the same exit status. Only rank 0 raises an error
    with a message. The process must end soon afterwards, through `cli.run`.
    """
    variable = next((name for name in _SIZES if os.environ.get(name, "").isdecimal()), None)
    if variable is None or (size := int(os.environ[variable])) < 2:
        yield ProcessGroup()
        return
    require("mpi4py", "mpi", f"Running as {size} ranks")
    _choose_network(size)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"The MPI library cannot be loaded ({' '.join(str(error).split())}). Install kjbert's "
            "extra `mpi`, or name your site's library in MPI4PY_LIBMPI."
        ) from None
    if MPI.COMM_WORLD.size != size:
        raise InputError(
            f"{variable} is {size}, but MPI calls this process rank {MPI.COMM_WORLD.rank} of "
            f"{MPI.COMM_WORLD.size}: the launcher does not match the library "
            f"({MPI.get_vendor()[0]}). {_REMEDY} To run alone, unset {variable}."
        )
    for name in _SIZES:  # A child process, such as a sweep's trial, is no rank.
        os.environ.pop(name, None)
    if MPI.COMM_WORLD.rank:
        logging.getLogger("kjbert").setLevel(logging.ERROR)
        for name, level in _LOGGED_BY_ALL.items():
            logging.getLogger(name).setLevel(level)

    from kjbert.distributed.mpi import MpiGroup
    from kjbert.distributed.supervisor import Supervisor

    with Supervisor(MPI.COMM_WORLD.Dup()) as supervisor:
        yield MpiGroup(MPI.COMM_WORLD, supervisor)


def local_launcher(ranks: int) -> list[str]:
    """Return the words that start a command as `ranks` ranks on this machine, without any port."""
    require("mpi4py", "mpi", f"Running as {ranks} ranks")
    program = Path(sysconfig.get_path("scripts"), "mpiexec.gforker")
    if not program.exists():
        raise InputError(f"{program} does not exist. Install kjbert's extra `mpi`.")
    return [str(program), "-n", str(ranks)]


def _choose_network(size: int) -> None:
    """Set the defaults that MPI reads when it loads. A value that the user has set stays."""
    environment = os.environ
    with suppress(importlib.metadata.PackageNotFoundError):
        if "MPI4PY_LIBMPI" not in environment and importlib.metadata.version("mpich"):
            environment.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")  # The wheel's UCX is unreliable.
            if "PMIX_RANK" in environment and "PMI_SIZE" not in environment:  # It would abort.
                raise InputError(f"The MPICH wheel does not work with this launcher. {_REMEDY}")
    local = environment.get("MPI_LOCALNRANKS") or environment.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    is_gforker = "PMI_DEBUG" in environment and "MPI_APPNUM" in environment
    if (
        int(local) == size
        if local
        else is_gforker or environment.get("SLURM_STEP_NUM_NODES") == "1"
    ):
        # All ranks are on this machine, so no other machine should reach their ports.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment.setdefault("FI_PROVIDER", "tcp")
        environment.setdefault("FI_TCP_IFACE", loopback)
        environment.setdefault("OMPI_MCA_btl", "^tcp")
