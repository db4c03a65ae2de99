#!/usr/bin/env bash
# Runs the kernels for AVX-512, VNNI and AMX on processors that Bochs emulates, and compares them
# with the portable ones and with each other. Run it by hand; emulation takes minutes.
#
# Usage: .ci/check-avx512.sh WORK_DIR
# It needs root on x86-64 Debian with g++, make, mmdebstrap, cpio and xorriso. $PYTHON has kjbert's
# test extra.
set -euo pipefail
mkdir -p "${1:?Give a folder to work in.}"
work=$(cd "$1" && pwd -P)
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-$PWD/.venv/bin/python}
boot=$work/boot guest=$work/guest

# The emulated machine runs Debian 13. Its packages are unpacked here, and none is installed.
# shellcheck disable=SC2016 # mmdebstrap expands it
backports='sed -i s/trixie-updates/trixie-backports/ "$1/etc/apt/sources.list"'
unpack() {
  [ -d "$1" ] ||
    mmdebstrap --quiet --variant=extract --setup-hook="$backports" --include="base-files,$2" trixie "$1"
}
unpack "$boot" bochsbios,vgabios,isolinux,syslinux-common,linux-image-cloud-amd64/trixie-backports
unpack "$guest" busybox-static,python3-numpy,python3-absl

# Bochs 3.0 reads AMX's signed bytes as unsigned, so it is built from Debian's source with that mended.
[ -x "$work/bochs/bochs" ] || (
  mkdir -p "$work"/bochs/{lists,archives}/partial && cd "$work/bochs"
  sed -n '1s/^deb /deb-src /p' "$boot/etc/apt/sources.list" >sources.list
  apt=(apt-get -qq -o Dir::State="$PWD" -o Dir::Cache="$PWD" -o Dir::Etc::SourceParts=-
    -o Dir::Etc::SourceList="$PWD/sources.list" -o APT::Sandbox::User=root)
  "${apt[@]}" update && "${apt[@]}" source --download-only bochs
  tar -xf bochs_*.orig.tar.xz --strip-components=1
  sed -i -E 's/Bit32s\(([xy]byte)/Bit8s(\1/g' cpu/avx/amx.cc
  CXXFLAGS=-O1 ./configure --with-nogui --enable-{x86-64,avx,evex,amx,cet,uintr,vmx=2,all-optimizations}
  make bochs
) >"$work/bochs.log" 2>&1

rm -rf "$guest"/{kjbert,tests,usr/share/doc} "$work/cd"
cp -r kjbert tests "$guest"
"$python" -m tests.by_hand.other_processor portable "$guest"
chroot "$guest" python3 -m compileall -qq /usr/lib /kjbert /tests || true
cat >"$guest/init" <<'END'
#!/usr/bin/busybox sh
export LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu/blas:/usr/lib/x86_64-linux-gnu/lapack
busybox mount -t proc proc /proc
sets="avx512 avx512_vnni"
busybox grep -q amx_tile /proc/cpuinfo && sets=avx512_vnni
for name in $sets; do /usr/bin/python3 -m tests.by_hand.other_processor "$name" /; done
busybox poweroff -f
END
chmod +x "$guest/init"

mkdir "$work/cd"
(cd "$guest" && find . | cpio --quiet -o -H newc) >"$work/cd/initrd"
cp "$boot"/usr/lib/modules/*/vmlinuz "$work/cd/linux"
cp "$boot"/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} "$work/cd"
# Linux enables AMX only with extended feature disable (XFD), which Bochs lacks. From 6.15 on, it can
# be told to assume XFD, its feature 324. It then saves no tile registers, so the cases run on one
# thread. Without the last two options, Linux does not boot on the emulated Sapphire Rapids.
echo "DEFAULT linux initrd=initrd console=ttyS0,115200 quiet setcpuid=324" \
  "no5lvl spectre_v2=retpoline" >"$work/cd/isolinux.cfg"
xorriso -as mkisofs -quiet -o "$work/cd.iso" -b isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table "$work/cd"

cd "$work"
for processor in sapphire_rapids corei7_icelake_u; do
  : >serial.txt
  # Bochs ends with status 1 when its machine is switched off.
  timeout -s KILL 30m bochs/bochs -q -f /dev/null "cpu: model=$processor, ips=200000000" \
    'megs: 1024' 'romimage: file=boot/usr/share/bochs/BIOS-bochs-latest' \
    'vgaromimage: file=boot/usr/share/vgabios/vgabios.bin' 'speaker: enabled=0' \
    'ata0-master: type=cdrom, path=cd.iso, status=inserted' 'boot: cdrom' \
    'com1: enabled=1, mode=file, dev=serial.txt' >"$processor.log" 2>&1 </dev/null || true
  cat serial.txt
done | tee kernels.txt
grep -q 'with AMX' kernels.txt
test "$(grep -o 'digest .*' kernels.txt | uniq -c | awk '{print $1}')" = 3
echo "Neither VNNI nor AMX changes a bit."
