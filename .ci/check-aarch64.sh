#!/usr/bin/env bash
# Builds an aarch64 bundle, installs it and trains a toy BERT on an emulated ARMv8.0 with no
# network, on the NEON kernels, and compares the losses with this machine's. Then it compares
# both ARM libraries of kernels with the portable one. Run it by hand; emulation takes minutes.
#
# Usage: .ci/check-aarch64.sh WORK_DIR
# It needs x86-64 Debian 12 with qemu-user-static and iproute2. $PYTHON has kjbert's test extra.
set -euo pipefail
mkdir -p "${1:?Give a folder to work in.}"
work=$(cd "$1" && pwd -P)
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
sysroot=$work/sysroot

# Debian's arm64 Python, through an apt with a state of its own: nothing is installed.
if [ ! -f "$work/python.tar" ]; then
  mkdir -p "$work"/apt/{lists,archives}/partial "$sysroot" "$work/python"/{bin,lib}
  : >"$work/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt"
    -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6
  for package in "$work"/apt/archives/*.deb; do dpkg -x "$package" "$sysroot"; done
  # As a standalone build whose python3 starts the emulator, so that child processes get it too.
  cp -a "$sysroot/usr/bin/python3.11" "$work/python/bin/"
  cp -a "$sysroot/usr/lib/python3.11" "$work/python/lib/"
  cat >"$work/python/bin/python3" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu "\${ARM_CPU:-cortex-a57}" -L '$sysroot' -0 "\$0" "\$(readlink -f "\$0").11" "\$@"
END
  chmod +x "$work/python/bin/python3"
  tar -cf "$work/python.tar" -C "$work" python
fi

rm -rf "$work"/{toy,bundle,x86_64,aarch64}
"$python" - "$work/toy" <<'END'
import sys
from pathlib import Path
from tests.commands import toy_flags
folder = Path(sys.argv[1])
# In float32 and with exact gradients, two instruction sets differ only in the last bits.
flags = [*toy_flags(folder), "--max_steps=14", "--precision=float32", "--gradients=exact"]
(folder / "toy.flags").write_text("\n".join(flags) + "\n")
END
"$python" -m kjbert.bundle --platform=aarch64 --python_archive="$work/python.tar" \
  --flagfile="$work/toy/toy.flags" --output="$work/bundle"
"$python" -m kjbert.train --flagfile="$work/toy/toy.flags" --job-dir="$work/x86_64"
rm -r "$work/toy"

offline() {
  (cd "$work" && env -u PYTHONPATH -u XDG_CACHE_HOME -u HF_HOME HOME="$work/home" \
    unshare --map-root-user --net "$@")
}
offline sh bundle/install.sh --nocompile
# Bytecode is the same on both machines, and far quicker to make on this one.
"$python" -W ignore -m compileall -qq "$work"/bundle/.venv/lib/*/site-packages/{jax,keras,numpy} \
  "$work"/bundle/.python-*/python/lib || true
offline bundle/.venv/bin/python -c 'import platform; assert platform.machine() == "aarch64"'
offline bundle/launch/run.sh --flagfile=bundle/bundle.flags --job-dir=aarch64 2>&1 |
  tee "$work/log.txt"
grep -q 'Kernels: native, for neon' "$work/log.txt"

"$python" - "$work" <<'END'
import sys
from pathlib import Path
import numpy as np
from tests.commands import losses, metrics, weights
jobs = [Path(sys.argv[1], name) for name in ("x86_64", "aarch64")]
x86, arm = (np.array([*losses(job), metrics(job)["eval"]["loss"]]) for job in jobs)
for name, one, other in zip([*range(1, len(x86)), "eval"], x86, arm, strict=True):
    print(f"{name:>4}  {one:.7f}  {other:.7f}")
ours, theirs = map(weights, jobs)
print(f"Losses differ by at most {np.abs(x86 - arm).max():.1e},", end=" ")
print(f"and weights by {max(np.abs(ours[name] - theirs[name]).max() for name in ours):.1e}.")
np.testing.assert_allclose(arm, x86, atol=1e-5, rtol=0)
END

"$python" -m tests.by_hand.other_processor portable "$work"
for pair in neon:cortex-a57 neon_dotprod:cortex-a76; do
  offline env PYTHONPATH="$PWD" ARM_CPU="${pair#*:}" bundle/.venv/bin/python \
    -m tests.by_hand.other_processor "${pair%:*}" .
done | tee "$work/kernels.txt"
test "$(grep -o 'digest .*' "$work/kernels.txt" | uniq | wc -l)" = 1
echo "The dot product changes no bit."
