#!/usr/bin/env bash
# Trains with one rank on each host: launch/ssh.sh node1,node2 --flagfile=rte.flags
#
# The first host writes the job directory. Each needs this folder, and the present working
# directory, at the same paths. The traffic is not authenticated: use a trusted network.
#   KJBERT_SSH_OPTIONS       further words for ssh, such as "-p 2222"
#   KJBERT_MPIEXEC_OPTIONS   further words for mpiexec, such as "-iface eth1"
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

case ${1:-} in
  '' | -* | *,-* | ,* | *,,* | *[[:space:]]*)
    echo "error: name the hosts first, as in: launch/ssh.sh node1,node2 --flagfile=rte.flags" >&2
    exit 2
    ;;
esac
list=$1
shift
IFS=, read -r -a hosts <<<"$list"
export HYDRA_LAUNCHER_EXTRA_ARGS="${KJBERT_SSH_OPTIONS:-} -T -o BatchMode=yes -o ConnectTimeout=20 \
-o ServerAliveInterval=5 -o ServerAliveCountMax=4"
read -r -a ssh_options <<<"$HYDRA_LAUNCHER_EXTRA_ARGS"
read -r -a options <<<"${KJBERT_MPIEXEC_OPTIONS:-} -launcher ssh -hosts $list -ppn 1 -genvnone"

# mpiexec starts its helper from the environment on each host, and would wait for ever for one
# that it cannot reach.
"$BASH" "$root/launch/setup.sh" mpi
for host in "${hosts[@]}"; do
  # shellcheck disable=SC2029 # the path is quoted for the host's shell
  ssh -n "${ssh_options[@]}" "$host" "bash $(printf %q "$root/launch/setup.sh") mpi" || {
    echo "error: ssh could not run $root/launch/setup.sh on $host." >&2
    exit 1
  }
done

# In a process group of its own, so that Ctrl-C or a closed terminal does not cut the connections
# before the job has saved its state.
set -m
"$root/.venv/bin/mpiexec" "${options[@]}" -n "${#hosts[@]}" \
  "$root/.venv/bin/python" -P -m kjbert.train ${1+"$@"} </dev/null &
set +m
job=$! stopped=143
trap 'stopped=130; kill -TERM "$job"' INT
trap 'kill -TERM "$job"' TERM HUP
# After a host was lost, mpiexec would wait for ever, although every ssh under it has ended.
idle=0
while kill -0 "$job" 2>/dev/null; do
  if ps -A -o ppid= -o stat= | grep -E "^ *$job +[^Z ]" >/dev/null; then idle=0; fi
  if ((++idle > 30)); then kill -KILL "$job" 2>/dev/null || true; fi
  sleep 0.3 || true
done
status=0
wait "$job" 2>/dev/null || status=$?
case $status in
  0 | 1 | 2 | 129 | 130) exit "$status" ;;
  143) exit "$stopped" ;;
  *)
    echo "error: a rank has died, or its host was lost. Run the same command again to go on." >&2
    exit 1
    ;;
esac
