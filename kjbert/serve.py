"""`kjbert serve`: answer requests for predictions, vectors or rankings over HTTP."""

import os
import re
from dataclasses import replace
from typing import Any

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.errors import InputError, renaming
from kjbert.flag import Flag, flags_of
from kjbert.serving.options import METRICS_ROUTE, OPENAPI_ROUTE, Options
from kjbert.task_flags import PREDICTION_FLAGS

_SUMMARY = (
    'Serve a trained model over HTTP: POST /predict takes {"instances": [...]} and gives '
    '{"predictions": [...]}. A sentence encoder also answers /embed and /v1/embeddings, and a '
    "reranker /rerank. AIP_PREDICT_ROUTE and AIP_HEALTH_ROUTE add routes."
)
_TOKEN_VARIABLE = "KJBERT_SERVE_TOKEN"
# fmt: off
_MODEL = replace(model_flags.MODEL, required=False, default_text="$AIP_STORAGE_URI")
_PORT = Flag("port", "integer", "The port; 0 takes a free one.", minimum=0, maximum=65535,
             default_text="$AIP_HTTP_PORT, or 8080", topic="network")
_FLAGS = (
    _MODEL, model_flags.PRECISION, model_flags.MAX_SEQ_LENGTH, *model_flags.SELECTION,
    Flag("prompt", "string", "A sentence encoder's prompt for requests that name none: a name of "
         "the model's, or a prefix.", default_text="the model's default prompt, else none",
         topic="model"),
    *(model_flags.from_train(name, "model") for name in ("query_prompt", "document_prompt")),
    Flag("host", "string", "The address to listen on. A container needs 0.0.0.0.",
         default="127.0.0.1", topic="network"),
    _PORT,
    Flag("token_file", "path", "A local file with the bearer token that requests must carry.",
         default_text=f"the token in ${_TOKEN_VARIABLE}, or none", topic="network"),
    *flags_of(Options()),
)
# fmt: on
_TRAIN_FLAGS = (*PREDICTION_FLAGS, *model_flags.CORES)


@renaming(model_flags.RENAMED)
def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parsed = parse_command(argv, "serve", _SUMMARY, _FLAGS, _TRAIN_FLAGS)
    values = parsed.values
    model = values["model"] or _from_environment("AIP_STORAGE_URI", _MODEL)
    if not model:
        raise InputError(f"--model is required. {_MODEL.help}")
    if (port := values["port"]) is None:
        port = _from_environment("AIP_HTTP_PORT", _PORT, 8080)
    options = Options(
        predict_route=_route("AIP_PREDICT_ROUTE", Options.predict_route),
        health_route=_route("AIP_HEALTH_ROUTE", Options.health_route),
        token=_token(values["token_file"]),
        **{flag.name: values[flag.name] for flag in flags_of(Options())},
    )
    from kjbert.serving.opening import open_service
    from kjbert.serving.server import listen, serve

    with listen(values["host"], port) as listener:
        service, routes = open_service(model, values, parsed.settings)
        serve(service, options, listener, routes)


def _from_environment(name: str, flag: Flag, default: Any = None) -> Any:
    """Return the value of `flag` that the environment variable `name` gives, or `default`."""
    text = os.environ.get(name)
    try:
        return flag.read(text) if text else default
    except ValueError as error:
        raise InputError(
            f"{name}={text}, but {error}. Correct it, or give {flag.option}."
        ) from None


def _route(name: str, default: str) -> str:
    route = os.environ.get(name) or default
    if not re.fullmatch(r"/[\w\-.~:@/]*", route) or route in (METRICS_ROUTE, OPENAPI_ROUTE):
        raise InputError(
            f"{name}={route}, but it must be a plain path such as {default}, and neither "
            f"{METRICS_ROUTE} nor {OPENAPI_ROUTE}."
        )
    return route


def _token(path: str | None) -> str | None:
    """Return the bearer token, or None. It is no flag, since other users see flags in `ps`."""
    if path:
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(4096)
        except OSError as error:
            raise InputError(f"--token_file={path} cannot be read: {error.strerror}.") from None
    elif _TOKEN_VARIABLE in os.environ:  # an empty one is refused: the secret failed to load
        token = os.environ[_TOKEN_VARIABLE]
    else:
        return None
    if not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        origin = f"--token_file={path}" if path else _TOKEN_VARIABLE
        raise InputError(
            f"{origin} must hold one word of 1 to 1,024 ASCII characters. Make one with "
            "`openssl rand -hex 32`."
        )
    return token.strip()


if __name__ == "__main__":
    cli.run(main)
