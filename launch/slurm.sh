#!/usr/bin/env bash
# Submits a job that trains with one process a task, and goes on past its time limit:
#   launch/slurm.sh --nodes=4 --cpus-per-task=16 --time=4:00:00 -- --flagfile=rte.flags
#
# What stands before -- is for sbatch. The traffic is not authenticated: use a trusted network.
#   KJBERT_SAVE_SECONDS   how long before the time limit the job saves and requeues itself (120)
#   KJBERT_MAX_REQUEUES   how often it may (100)
#   KJBERT_PORT           on the first node (by default it follows from the job's id)
set -euo pipefail

# Slurm runs a copy of this file, so the job is told where kjbert is.
case ${1:-} in
  --in-task)
    # Slurm 23.02.0 to 23.02.4 leave SLURM_NTASKS unset under --ntasks-per-node.
    exec "$2/.venv/bin/python" -P -m "${@:3}" \
      "--num_processes=${SLURM_STEP_NUM_TASKS:-$SLURM_NTASKS}" "--process_id=$SLURM_PROCID"
    ;;
  --in-job)
    root=$2 module=$3
    shift 3
    # Slurm's early signal goes to the tasks only. One that comes here too is scancel or the limit.
    ended=
    trap 'ended=1' TERM
    step=(srun --kill-on-bad-exit=0 --wait=0)
    [ -z "${SLURM_CPUS_PER_TASK:-}" ] || step+=("--cpus-per-task=$SLURM_CPUS_PER_TASK")
    status=0
    if [ "$module" = kjbert.sweep ]; then
      "${step[@]}" "$root/.venv/bin/python" -P -m "$module" "$@" || status=$?
    else
      first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
      "${step[@]}" "$BASH" "$root/launch/slurm.sh" --in-task "$root" "$module" "$@" \
        "--coordinator_address=$first:${KJBERT_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" ||
        status=$?
    fi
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
    ;;
esac

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)
module=kjbert.train
if [ "${1:-}" = --as-sweep ]; then
  module=kjbert.sweep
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
"$BASH" "$root/launch/setup.sh"
exec sbatch "${options[@]}" "$root/launch/slurm.sh" --in-job "$root" "$module" "$@"
