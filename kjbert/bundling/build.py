"""Assembles a bundle in a temporary folder, so that it appears completely or not at all."""

import contextlib
import json
import logging
import os
import shlex
import shutil
from pathlib import Path

import kjbert
from kjbert import scratch
from kjbert.bundling import installer
from kjbert.bundling.inputs import InputPacker
from kjbert.bundling.request import BundleRequest, flag_file_text
from kjbert.bundling.target import oldest_glibc, pinned_lists
from kjbert.bundling.wheels import gather_wheels
from kjbert.errors import InputError, RunError
from kjbert.extras import PACKAGE, shipped
from kjbert.kernels.build import INSTRUCTION_SETS, library_path

log = logging.getLogger(__name__)


def build_bundle(request: BundleRequest) -> None:
    """Write the bundle to `request.output`, and log how to install and run it."""
    output = Path(os.path.realpath(request.output))
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output={request.output} exists already. Give a new folder.")
    if any(map(output.is_relative_to, (PACKAGE, shipped("flags"), shipped("launch")))):
        raise InputError(f"--output={request.output} lies in kjbert's own files. Give another.")
    _require_kernels(request.target.machine)
    cleanup = contextlib.ExitStack()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        root = cleanup.enter_context(scratch.temporary_folder(output.parent, output.name))
    except OSError as error:
        raise InputError(f"--output={request.output} cannot be made: {error.strerror}.") from None
    try:
        with cleanup:
            _fill(root, request)
            size = _write_checksums(root)
            if output.exists():
                output.rmdir()
            root.rename(output)
    except OSError as error:
        raise RunError(f"The bundle could not be written: {error}") from None
    _log_next_steps(request, size)


def _require_kernels(machine: str) -> None:
    """Refuse unless the kernels for `machine` are built, since the server cannot compile them."""
    needed = (each for each in INSTRUCTION_SETS if each.machine == machine)
    if absent := [each.name for each in needed if not library_path(each, "linux").exists()]:
        raise InputError(
            f"This install lacks native kernels for {machine} Linux ({', '.join(absent)}), which "
            "the bundle must carry. Install kjbert again (in a checkout, run launch/setup.sh); "
            "`pip install -v` shows why a build fails."
        )


def _fill(root: Path, request: BundleRequest) -> None:
    inputs, target = InputPacker(root), request.target
    for job in request.jobs:
        inputs.add(job)
    _write(root / "bundle.flags", flag_file_text(request, inputs.places))

    extras = _needed_extras(request, inputs)
    wheels = gather_wheels(target.pins(pinned_lists(extras)), target)
    (root / "wheels").mkdir()
    for wheel in wheels:
        shutil.copyfile(wheel, root / "wheels" / wheel.name)

    _copy_source(PACKAGE, root / "kjbert", exclude=("flags", "launch"))
    _copy_source(shipped("flags"), root / "flags")
    _copy_source(shipped("launch"), root / "launch", exclude=("test.sh", "pin.py", "hatch_hook.py"))
    manifest = {
        "format_version": installer.FORMAT_VERSION,
        "kjbert": kjbert.__version__,
        "platform": target.machine,
        "python": target.python_version,
        "glibc": f"2.{oldest_glibc(wheels)}",
        "extras": extras,
    }
    _write(root / installer.MANIFEST, json.dumps(manifest, indent=2) + "\n")

    variables = {name: str(manifest[name]) for name in ("platform", "python", "glibc")}
    variables |= {"archive": "", "checksum": "", "interpreter": ""}
    if target.archive:
        # tar detects the compression from the content, so the suffix is only for people.
        name = "python.tar" + "".join(target.archive.suffixes[-1:]).replace(".tar", "")
        shutil.copyfile(target.archive, root / name)
        checksum = installer.sha256(root / name)
        variables |= {"archive": name, "checksum": checksum, "interpreter": target.interpreter}
    script = (PACKAGE / "bundling" / "install.sh").read_text(encoding="utf-8")
    for name, value in variables.items():
        script = script.replace(f"\n{name}=''", f"\n{name}={shlex.quote(value)}")
    _write(root / "install.sh", script)


def _needed_extras(request: BundleRequest, inputs: InputPacker) -> list[str]:
    needs = {"tensorflow": "a TensorFlow checkpoint"} if inputs.has_tf_checkpoint else {}
    for job in request.jobs:
        formats = job.output.export_formats or ()
        if "saved_model" in formats or job.output.model_export_path:
            needs["tensorflow"] = "the SavedModel"
        if "onnx" in formats or "onnx_int8" in formats:
            needs["onnx"] = "the ONNX export"
        for path in (job.output.job_dir, job.output.model_export_path or ""):
            if path.startswith("gs://") and "gcs" not in request.extras:
                raise InputError(
                    f"The job writes to {path}, which needs a network. Give a folder on the "
                    "server, or add --extras=gcs if the server reaches the bucket."
                )
    for extra, reason in needs.items():
        if extra not in request.extras:
            log.info("Adding the extra %s, for %s.", extra, reason)
    return sorted({*request.extras, *needs})


def _copy_source(source: Path, copy: Path, exclude: tuple[str, ...] = ()) -> None:
    for file in source.rglob("*"):
        parts = file.relative_to(source).parts
        if file.is_dir() or parts[0] in exclude or "__pycache__" in parts or parts[-1][0] == ".":
            continue
        copy.joinpath(*parts).parent.mkdir(parents=True, exist_ok=True)
        if file.suffix in installer.SCRIPTS:
            _write(copy.joinpath(*parts), file.read_text(encoding="utf-8"))
        else:
            shutil.copyfile(file, copy.joinpath(*parts))


def _write(path: Path, text: str) -> None:
    """Write text with Linux's line endings, which a checkout on Windows may have lost."""
    path.write_text(text, encoding="utf-8", newline="\n")
    if path.suffix in installer.SCRIPTS:
        path.chmod(0o755)


def _write_checksums(root: Path) -> int:
    """Write the checksums in the format of `sha256sum`, and return the bundle's size in bytes."""
    files = sorted(path for path in root.rglob("*") if path.is_file())
    lines = [f"{installer.sha256(file)}  {file.relative_to(root).as_posix()}\n" for file in files]
    _write(root / installer.CHECKSUMS, "".join(lines))
    return sum(file.stat().st_size for file in files)


def _log_next_steps(request: BundleRequest, size: int) -> None:
    folder = shlex.quote(Path(os.path.realpath(request.output)).name)
    job_dir = "" if "job_dir" in request.flags else " --job-dir=runs/first"
    log.info(
        "Wrote %s (%s MiB). Copy it to the server, and there run:\n  sh %s/install.sh\n"
        "  %s/.venv/bin/kjbert %s --flagfile=%s/bundle.flags%s",
        *(request.output, f"{size / 2**20:,.0f}", folder, folder, request.command, folder),
        job_dir,
    )
