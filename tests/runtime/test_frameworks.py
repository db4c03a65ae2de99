import subprocess
import sys

from tests.commands import environment


def test_a_command_keeps_keras_from_loading_what_it_does_not_need():
    code = """
import sys
from kjbert import cli
from kjbert.runtime.keras_import import import_keras

def main(argv):
    import_keras()
    print(sorted({"keras", "pandas", "polars", "sklearn", "tensorflow"} & set(sys.modules)))

cli.run(main)
"""
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, env=environment(), text=True) == "['keras']\n"
