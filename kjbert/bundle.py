"""`kjbert bundle`: pack kjbert, its dependencies, models and data for a server with no network."""

from kjbert import cli
from kjbert.bundling.request import parse_request


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    request = parse_request(argv)
    from kjbert.bundling.build import build_bundle

    build_bundle(request)


if __name__ == "__main__":
    cli.run(main)
