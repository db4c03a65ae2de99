"""Puts a bundle together. It appears whole or not at all."""

import contextlib
import json
import logging
import os
import shlex
import shutil
from pathlib import Path

import kjbert
from kjbert import scratch
from kjbert.bundling import flag_file, installer
from kjbert.bundling.inputs import InputPacker
from kjbert.bundling.request import Order
from kjbert.bundling.standalone import Standalone, inspect_archive
from kjbert.bundling.target import Target, oldest_glibc, pinned_lists, shipped
from kjbert.bundling.wheels import gather_wheels
from kjbert.errors import InputError, RunError
from kjbert.kernels.build import INSTRUCTION_SETS, library_path

log = logging.getLogger(__name__)

_PACKAGE = Path(kjbert.__file__).resolve().parent


def build_bundle(order: Order) -> None:
    output = Path(os.path.realpath(order.output))
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output={order.output} exists already. Give a new folder.")
    if any(output.is_relative_to(own) for own in (_PACKAGE, shipped("flags"), shipped("launch"))):
        raise InputError(f"--output={order.output} lies in kjbert's own files. Give another.")
    _require_kernels(order.machine)
    python = None
    if order.python_archive:
        python = inspect_archive(order.python_archive, order.machine, order.python)
    version = python.version if python else order.python or (3, 11)
    target = Target(order.machine, version, order.glibc)
    cleanup = contextlib.ExitStack()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        root = cleanup.enter_context(scratch.temporary_folder(output.parent, output.name))
    except OSError as error:
        raise InputError(f"--output={order.output} cannot be made: {error.strerror}.") from None
    try:
        with cleanup:
            _fill(root, order, target, python)
            size = _write_checksums(root)
            if output.exists():
                output.rmdir()
            root.rename(output)
    except OSError as error:
        raise RunError(f"The bundle could not be written: {error}") from None
    _say_what_next(order, size)


def _require_kernels(machine: str) -> None:
    """They travel inside the package, and the server has nothing to compile them with."""
    forms = [
        instruction_set
        for instruction_set in INSTRUCTION_SETS
        if instruction_set.machine == machine
    ]
    if absent := [
        instruction_set.name
        for instruction_set in forms
        if not library_path(instruction_set, "linux").exists()
    ]:
        raise InputError(
            f"This install lacks native kernels for {machine} Linux ({', '.join(absent)}), which "
            "the bundle must carry. Install kjbert again (in a checkout, run launch/setup.sh); "
            "`pip install -v` shows why a build fails."
        )


def _fill(root: Path, order: Order, target: Target, python: Standalone | None) -> None:
    inputs = InputPacker(root)
    for job in order.work.jobs:
        inputs.add(job)
    _write(root / "bundle.flags", flag_file.render(order.work, inputs.places))

    extras = _extras(order, inputs)
    wheels = gather_wheels(target.pins(pinned_lists(extras)), target)
    (root / "wheels").mkdir()
    for wheel in wheels:
        shutil.copyfile(wheel, root / "wheels" / wheel.name)

    _copy_source(_PACKAGE, root / "kjbert", leave=("flags", "launch"))
    _copy_source(shipped("flags"), root / "flags")
    _copy_source(shipped("launch"), root / "launch", leave=("test.sh", "pin.py", "hatch_hook.py"))
    manifest = {
        "format_version": installer.FORMAT_VERSION,
        "kjbert": kjbert.__version__,
        "platform": target.machine,
        "python": target.python_version,
        "glibc": f"2.{oldest_glibc(wheels)}",
        "extras": extras,
    }
    _write(root / installer.MANIFEST, json.dumps(manifest, indent=2) + "\n")

    facts = {name: str(manifest[name]) for name in ("platform", "python", "glibc")}
    facts |= {"archive": "", "checksum": "", "interpreter": ""}
    if python:
        # tar tells the compression by the content.
        name = "python.tar" + "".join(python.archive.suffixes[-1:]).replace(".tar", "")
        shutil.copyfile(python.archive, root / name)
        checksum = installer.sha256(root / name)
        facts |= {"archive": name, "checksum": checksum, "interpreter": python.interpreter}
    script = (_PACKAGE / "bundling" / "install.sh").read_text(encoding="utf-8")
    for name, value in facts.items():
        script = script.replace(f"\n{name}=''", f"\n{name}={shlex.quote(value)}")
    _write(root / "install.sh", script)


def _extras(order: Order, inputs: InputPacker) -> list[str]:
    needs = {"tensorflow": "a TensorFlow checkpoint"} if inputs.has_tf_checkpoint else {}
    for job in order.work.jobs:
        formats = job.output.export_formats or ()
        if "saved_model" in formats or job.output.model_export_path:
            needs["tensorflow"] = "the SavedModel"
        if "onnx" in formats or "onnx_int8" in formats:
            needs["onnx"] = "the ONNX export"
        for path in (job.output.job_dir, job.output.model_export_path or ""):
            if path.startswith("gs://") and "gcs" not in order.extras:
                raise InputError(
                    f"The job writes to {path}, which needs a network. Give a folder on the "
                    "server, or add --extras=gcs if the server reaches the bucket."
                )
    for extra, reason in needs.items():
        if extra not in order.extras:
            log.info("Adding the extra %s, for %s.", extra, reason)
    return sorted({*order.extras, *needs})


def _copy_source(source: Path, copy: Path, leave: tuple[str, ...] = ()) -> None:
    for file in source.rglob("*"):
        parts = file.relative_to(source).parts
        if file.is_dir() or parts[0] in leave or "__pycache__" in parts or parts[-1][0] == ".":
            continue
        copy.joinpath(*parts).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in installer.SCRIPTS:
            _write(copy.joinpath(*parts), file.read_text(encoding="utf-8"))
        else:
            shutil.copyfile(file, copy.joinpath(*parts))


def _write(path: Path, text: str) -> None:
    """With Linux's line ends, which a checkout on Windows may have lost."""
    path.write_text(text, encoding="utf-8", newline="\n")
    if path.suffix in installer.SCRIPTS:
        path.chmod(0o755)


def _write_checksums(root: Path) -> int:
    """As `sha256sum -c` reads them. Returns the bundle's size in bytes."""
    files = sorted(path for path in root.rglob("*") if path.is_file())
    lines = [f"{installer.sha256(file)}  {file.relative_to(root).as_posix()}\n" for file in files]
    _write(root / installer.CHECKSUMS, "".join(lines))
    return sum(file.stat().st_size for file in files)


def _say_what_next(order: Order, size: int) -> None:
    folder = shlex.quote(Path(os.path.realpath(order.output)).name)
    job_dir = "" if "job_dir" in order.work.flags else " --job-dir=runs/first"
    log.info(
        "Wrote %s (%s MiB). Copy it to the server, and there run:\n  sh %s/install.sh\n"
        "  %s/.venv/bin/kjbert %s --flagfile=%s/bundle.flags%s",
        *(order.output, f"{size / 2**20:,.0f}", folder, folder, order.work.command, folder),
        job_dir,
    )
