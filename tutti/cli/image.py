"""`tutti image`: images from a prompt, over REST."""

import argparse
import base64
import contextlib
import functools
import os
import time
from pathlib import Path

from tutti import catalogue
from tutti.cli.server import add_server_arguments, gateway, health
from tutti.cli.terminal import StatusLine, harmless
from tutti.errors import SetupError, file_errors
from tutti.flags import add_option
from tutti.rest import Json, events
from tutti.settings import DEFAULT_IMAGE_MODEL, ComputeSettings, ModelSettings
from tutti.supervisor import Supervisor

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_BAR_WIDTH = 30
# The flags that go into the request: each one's field there, its type and its help.
_FIELDS = {
    "negative-prompt": ("negative_prompt", str, "what the image should not show"),
    "seed": ("seed", int, "image i uses seed + i"),
    "cfg-scale": ("true_cfg_scale", float, "classifier-free guidance (CFG) with the negative prompt"),
    "guidance-scale": ("guidance_scale", float, "for models with built-in guidance"),
    "num-images-per-prompt": ("n", int, "how many images (default: 1)"),
    "num-inference-steps": ("num_inference_steps", int, "(default: the model's)"),
    "height": ("height", int, "in pixels (default: the model's)"),
    "width": ("width", int, "in pixels (default: the model's)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(add_option, parser)
    parser.add_argument("words", nargs="*", metavar="TEXT", help="what to draw")
    add("prompt", metavar="TEXT", help="the same, as a flag")
    for name, (field, kind, text) in _FIELDS.items():
        add(name, dest=field, type=kind, metavar="TEXT" if kind is str else "N", help=text)
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default=Path("image.png"),
        metavar="FILE",
        help="a .png, .jpg or .webp file; several get _0, _1 and so on (default: image.png)",
    )
    model_help = f"(default: the server's, or {DEFAULT_IMAGE_MODEL})"
    add("model", default=os.environ.get("TUTTI_IMAGE_MODEL"), help=model_help)
    add_server_arguments(parser)
    add("device", help="start a server on this device, as `tutti serve` would")
    add(
        "image-offload",
        choices=("none", "encoder", "all"),
        help="start a server with these weights in host memory",
    )


def run(args: argparse.Namespace) -> int:
    body = _request_body(args)
    _prepare(args.output)
    with _gateway(args) as url, contextlib.closing(_Bar()) as bar:
        for event in events(url, "/v1/images/generations", body, args.api_key, args.ssl_ca_certs):
            for warning in event.get("warnings", ()):
                bar.say(f"tutti image: warning: {harmless(warning['message'])}")
            if event["type"] == "image_generation.loading":
                bar.loading(event["loading"])
            elif event["type"] == "image_generation.progress":
                bar.show(event["step"], event["steps"])
            elif event["type"] == "image_generation.completed":
                stem = f"{args.output.stem}_{int(event['index'])}" if (args.n or 1) > 1 else args.output.stem
                path = args.output.with_stem(stem)
                with _writing(path):
                    path.write_bytes(base64.b64decode(event["b64_json"]))
                bar.say(harmless(f"{event['size']}, seed {event['seed']}"))
                print(path, flush=True)
    return 0


def _request_body(args: argparse.Namespace) -> Json:
    if args.words and args.prompt is not None:
        raise SetupError("The prompt is given twice. Give TEXT or --prompt, not both.")
    if not args.words and args.prompt is None:
        raise SetupError('Say what to draw, as in: tutti image "a cup of coffee".')
    if args.output.suffix.lower() not in _FORMATS:
        raise SetupError(f"--output must end in one of {', '.join(_FORMATS)}, but is {args.output}.")
    return {
        "model": args.model,
        "prompt": args.prompt or " ".join(args.words),
        "output_format": _FORMATS[args.output.suffix.lower()],
        "stream": True,
        "include_progress": True,
        **{field: getattr(args, field) for field, _, _ in _FIELDS.values()},
    }


def _prepare(output: Path) -> None:
    """Reports a bad path before an image is generated."""
    with _writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise SetupError(f"Cannot write {output}. Choose another --output.")


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return file_errors(f"Cannot write {path}", "Choose another --output.")


def _gateway(args: argparse.Namespace) -> contextlib.AbstractContextManager[str]:
    def has_image_model(url: str) -> bool:
        infos = (
            x["info"] for x in health(url).get("stages", ()) if x["role"] == "diffusion" and x["serving"]
        )
        return any(args.model in (None, info["model"], *info.get("aliases", ())) for info in infos)

    def own() -> Supervisor:
        model = catalogue.resolve_pipeline(args.model or DEFAULT_IMAGE_MODEL, "--model")
        served = ModelSettings(model=model.checkpoint, image_offload=args.image_offload or "none")
        return Supervisor(served, compute=ComputeSettings(device=args.device or "auto"))

    is_custom = args.device or args.image_offload
    if args.url and is_custom:
        raise SetupError("--device and --image-offload are for a new server. Leave them out, or else --url.")
    return gateway(args.url, lambda url: not is_custom and has_image_model(url), own)


class _Bar(StatusLine):
    """A progress bar on stderr, if that is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._began = time.monotonic()

    def show(self, step: int, steps: int) -> None:
        if step == 0:
            self._began = time.monotonic()
        left = f", {(time.monotonic() - self._began) * (steps - step) / step:.0f} s left" if step else ""
        self.draw(f"[{'#' * (_BAR_WIDTH * step // steps):<{_BAR_WIDTH}}] {step}/{steps}{left}")
