#!/usr/bin/env bash
# Submits a sweep as a job array, whose tasks claim trials from the one job directory:
#   launch/slurm_sweep.sh --array=1-8 --cpus-per-task=16 -- --flagfile=study.flags
# With --design=adaptive they are one search, with one budget.
#
# What stands before -- is for sbatch. Tasks requeue themselves as in slurm.sh.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

exec "$BASH" "$root/launch/slurm.sh" --as-sweep --job-name=kjbert-sweep --array=1-4 --ntasks=1 \
  ${1+"$@"}
