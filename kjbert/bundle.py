"""`kjbert bundle`: pack kjbert, its dependencies, models and data for a server with no network."""

from kjbert import cli
from kjbert.bundling.request import parse_request


def main(argv: list[str]) -> None:
    order = parse_request(argv)
    # Only now, so that --help and flag mistakes answer at once.
    from kjbert.bundling.build import build_bundle

    build_bundle(order)


if __name__ == "__main__":
    cli.run(main)
