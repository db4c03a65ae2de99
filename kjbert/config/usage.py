"""Formats flags for `--help`. Run as a module, it rewrites the reference in docs/flags.md."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from kjbert.config import foreign
from kjbert.config.table import TOPICS, TRAIN_FLAGS
from kjbert.flag import NUMERIC, Flag

REFERENCE_HEADING = "## The flags of `train`"
_TITLES = {"tables": "Your own tables"}
_FOREIGN = "Flags of other BERT tools, accepted with a warning where harmless"
_FLAGFILE = (
    "Read flags from a file, one a line. It is looked for as given, beside the file that names it, "
    "then among the shipped files. Later flags win."
)
_FIRST_FLAGS = """To start, the first of these flags is enough:
  --train_dataset_path=tickets.csv
      Your table of texts and labels: CSV, TSV, JSON, Parquet or xlsx.
  --initial_checkpoint=sentence-transformers/all-MiniLM-L6-v2
      The pretrained model: a Hugging Face name, or a folder. By default kjbert chooses.
  --job-dir=out
      The folder that gets the trained model, its scores and report.html: runs/tickets.
  --text_columns=subject,body
  --label_column=topic
      Only where kjbert cannot tell which columns hold the text and the label.

With no data at hand, try --flagfile=quickstart.flags. All flags follow.
"""


def answer_help(argv: Sequence[str], command: str, summary: str, flags: Sequence[Flag]) -> None:
    """If `argv` asks for help, print it and raise SystemExit."""
    if {"-h", "-?", "-help", "--help", "--helpshort", "--helpfull"}.isdisjoint(argv):
        return
    lines = [f"usage: kjbert {command} [--flagfile=FILE] [--name=value ...]", ""]
    lines += [textwrap.fill(summary, 100), "", *([_FIRST_FLAGS] if command == "train" else [])]
    lines += ["  --flagfile=FILE", _indented(_FLAGFILE)]
    names = {flag.name for flag in flags}
    for topic in dict.fromkeys(flag.topic for flag in flags):
        members = [flag for flag in flags if flag.topic == topic]
        if topic == foreign.TOPIC:
            lines += ["", f"{_FOREIGN}:", _indented(" ".join(flag.option for flag in members))]
            continue
        lines += ["", f"{_title(topic)}:"]
        for flag in members:
            default = _default(flag)
            note = default if default == "required" else f"default: {default}"
            lines.append(f"  {_synopsis(flag)}" + (f"  ({note})" if default else ""))
            aliases = ", ".join(f"--{alias}" for alias in flag.aliases if alias not in names)
            repeat = " It can be repeated." if flag.repeatable else ""
            lines.append(_indented(flag.help + repeat + (f" Also {aliases}." if aliases else "")))
    sys.stdout.write("\n".join(lines) + "\n")
    raise SystemExit(0)


def reference() -> str:
    """Return the tables of the flags of `train`, in Markdown, that end docs/flags.md."""
    lines = [REFERENCE_HEADING]
    for topic in TOPICS:
        lines += ["", f"### {_title(topic)}", "", "| flag | default | meaning |", "|---|---|---|"]
        for flag in TRAIN_FLAGS.values():
            if flag.topic != topic:
                continue
            meaning = flag.help.replace("*", r"\*")
            if flag.choices or flag.kind in NUMERIC:
                expected = flag.expected()
                meaning += f" {expected[0].upper()}{expected[1:]}."
            if flag.aliases:
                meaning += " Also " + ", ".join(f"`--{alias}`" for alias in flag.aliases) + "."
            lines.append(f"| `{flag.option}` | {_default(flag)} | {meaning} |")
    lines += ["", f"### {_FOREIGN}", "", "Any other value is refused.", ""]
    lines += ["| flag | harmless values |", "|---|---|"]
    lines += [f"| `--{flag.name}` | {flag.help} |" for flag in foreign.FLAGS]
    return "\n".join(lines) + "\n"


def _title(topic: str) -> str:
    return _TITLES.get(topic, topic[:1].upper() + topic[1:])


def _indented(text: str) -> str:
    return textwrap.indent(textwrap.fill(text, 94, break_on_hyphens=False), " " * 6)


def _synopsis(flag: Flag) -> str:
    if flag.kind == "boolean":
        return f"--[no]{flag.name}"
    if flag.choices:
        return f"{flag.option}=" + ("," if flag.kind == "list" else "|").join(flag.choices)
    shown = {"integer": "N", "float": "X", "list": "A,B", "string": "TEXT", "source": "NAME|PATH"}
    return f"{flag.option}={shown.get(flag.kind, 'PATH')}"


def _default(flag: Flag) -> str:
    if flag.required:
        return "required"
    return flag.default_text or ("" if flag.default in (None, ()) else flag.write(flag.default))


if __name__ == "__main__":
    page = Path(sys.argv[1])
    introduction = page.read_text(encoding="utf-8").partition(REFERENCE_HEADING)[0]
    page.write_text(introduction + reference(), encoding="utf-8")
