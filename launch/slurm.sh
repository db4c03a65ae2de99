#!/usr/bin/env bash
# Submits a job that trains with one rank a task, and goes on past its time limit:
#   launch/slurm.sh --nodes=4 --cpus-per-task=16 --time=4:00:00 -- --flagfile=rte.flags
#
# What stands before -- is for sbatch. The traffic is not authenticated: use a trusted network.
#   KJBERT_SAVE_SECONDS   how long before the time limit the job saves and requeues itself (120)
#   KJBERT_MAX_REQUEUES   how often it may (100)
#   SLURM_MPI_TYPE        srun's --mpi (pmi2)
set -euo pipefail

# Slurm runs a copy of this file, so the job is told where kjbert is.
if [ "${1:-}" = --in-job ]; then
  root=$2
  shift 2
  # Slurm's early signal goes to the tasks only. One that comes here too is scancel or the limit.
  ended= status=0
  trap 'ended=1' TERM
  srun "--mpi=${SLURM_MPI_TYPE:-pmi2}" --kill-on-bad-exit=0 --wait=0 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "$root/.venv/bin/python" -P -m "$@" || status=$?
  if [ "$status" = 143 ] && [ -z "$ended" ]; then
    if [ "${SLURM_RESTART_COUNT:-0}" -lt "${KJBERT_MAX_REQUEUES:-100}" ]; then
      # The plain id of an array's last task stands for the whole array.
      job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
      echo "Requeueing job ${job:=$SLURM_JOB_ID}." >&2
      scontrol requeue "$job"
    else
      echo "error: the job has reached KJBERT_MAX_REQUEUES. Submit it again to go on." >&2
    fi
  fi
  exit "$status"
fi

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
module=kjbert.train extra=mpi
if [ "${1:-}" = --as-sweep ]; then
  module=kjbert.sweep extra= # The tasks of an array need no MPI.
  shift
fi
options=(--job-name=kjbert --requeue --open-mode=append "--signal=TERM@${KJBERT_SAVE_SECONDS:-120}")
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  options+=("$1")
  shift
done
if [ $# -lt 2 ]; then
  echo "error: give sbatch's options, then --, then kjbert's flags." >&2
  exit 2
fi
shift

# Here, since the nodes may have no network.
"$BASH" "$root/launch/setup.sh" ${extra:+"$extra"}
exec sbatch "${options[@]}" "$root/launch/slurm.sh" --in-job "$root" "$module" "$@"
