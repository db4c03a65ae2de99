"""Runs `python -m kjbert COMMAND`."""

from kjbert.cli import console

if __name__ == "__main__":
    console()
