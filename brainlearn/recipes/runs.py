"""The folder of a run: its settings, metrics and figures."""

import io
import json
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from brainlearn.files import write_atomically

SETTINGS, METRICS = "run.json", "metrics.json"
OWN_FILES = (SETTINGS, METRICS, "*.safetensors")  # nothing else may write over these
# Where and how a run is carried out may change when it resumes.
_CIRCUMSTANCES = ("out", "resume", "device", "simulator", "command", "words", "traceback")


def is_first_process() -> bool:
    """Under ``torchrun``, all processes train, and the first alone scores and writes."""
    return int(os.environ.get("RANK", 0)) == 0


def _fresh_folder(recipe: str) -> Path:
    """Make the first of ``runs/RECIPE-1``, ``runs/RECIPE-2``, ... that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", f"{recipe}-{number}")).mkdir()
            break
    return folder


def settings_of(args: Namespace) -> dict[str, Any]:
    """What decides a run's result, as JSON values."""
    settings = {name: value for name, value in vars(args).items() if name not in _CIRCUMSTANCES}
    return json.loads(json.dumps(settings, default=lambda path: {"path": str(path.absolute())}))


def read_settings(folder: Path) -> Namespace:
    """The arguments with which the run in ``folder`` began."""
    path = folder / SETTINGS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no run: it has no {SETTINGS}")
    try:
        settings = json.loads(path.read_bytes(), object_hook=_revive_path)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("recipe"), str):
        raise ValueError(f"{path} does not name a recipe")
    here = {"out": folder, "resume": False, "device": "cpu", "simulator": "cpp_standalone"}
    return Namespace(**settings | here)


def _revive_path(entries: dict[str, Any]) -> Any:
    return Path(entries["path"]) if [*entries] == ["path"] else entries


@contextmanager
def new_run(args: Namespace) -> Iterator[None]:
    """Claim ``args.out``, and give it up again if the run fails before it has saved anything."""
    made = args.out is None or not args.out.exists()
    folder = args.out = args.out or _fresh_folder(args.recipe)
    if not made and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and --out takes a folder")
    if any(any(folder.glob(kept)) for kept in OWN_FILES):
        way = "add --resume, or" if (folder / SETTINGS).exists() else f"it has no {SETTINGS}, so"
        raise FileExistsError(f"{folder} already holds a run: {way} use another --out")
    folder.mkdir(parents=True, exist_ok=True)
    before = set(folder.iterdir())
    try:
        write_json(folder / SETTINGS, settings_of(args))
        yield
    finally:
        if set(folder.iterdir()) <= before | {folder / SETTINGS}:
            (folder / SETTINGS).unlink(missing_ok=True)
            if made:
                folder.rmdir()


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, default=lambda array: array.tolist())
    write_atomically(path, f"{text}\n".encode())


def save_figure(path: Path, figure: Any) -> None:
    """Save a ``matplotlib.figure.Figure`` as a PNG file."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())
