#!/usr/bin/env bash
# Trains on a machine with several NUMA nodes: launch/numa.sh --flagfile=rte.flags
# It is one process. With KJBERT_NUMA_NODES=all, each node gets a pinned MPI rank.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

"$BASH" "$root/launch/setup.sh" ${KJBERT_NUMA_NODES:+mpi}
exec "$root/.venv/bin/python" -P -m kjbert.jobs.numa ${1+"$@"}
