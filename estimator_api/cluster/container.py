"""Wraps a command to run in the site's image, through Apptainer or Singularity."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from estimator_api.cluster.settings import Settings
from wafer_model.errors import Error

_RUNTIMES = ("apptainer", "singularity")


def in_container(
    command: Sequence[str], settings: Settings, also_mount: Sequence[str]
) -> list[str]:
    """The command itself if no image is set. Folders keep their paths inside the container."""
    folders = [Path(name).expanduser().absolute() for name in settings.mount_dirs]
    for folder in folders:
        if not folder.exists():
            raise Error(f"--mount-dirs: {folder} does not exist. Create it, or leave it out.")
    if settings.image is None:
        return list(command)
    image, here = settings.image, Path.cwd()
    if "://" not in image and not Path(image := str(Path(image).expanduser().absolute())).exists():
        raise Error(f"image: {image} does not exist. Correct `image` in the site's csrun.yaml.")
    mounts = dict.fromkeys(map(str, [here, *folders, *also_mount]))
    binds = [f"--mount=type=bind,{_field('src', path)},{_field('dst', path)}" for path in mounts]
    # Without --no-eval, the runtime would have a shell expand the variables that it passes on.
    return [_runtime(settings), "exec", "--no-eval", *binds, f"--pwd={here}", image, *command]


def _field(key: str, path: str) -> str:
    """--mount is read as CSV, so unlike --bind it can carry a path with a comma or a colon."""
    field = f"{key}={path}"
    return '"' + field.replace('"', '""') + '"' if set(path) & set(',"') else field


def _runtime(settings: Settings) -> str:
    # One that the site names may exist only on the compute nodes.
    if runtime := settings.container_runtime or next(filter(shutil.which, _RUNTIMES), None):
        return runtime
    raise Error(
        f"image: {settings.image} needs apptainer or singularity, and neither is on PATH. Install "
        "one, or set `container_runtime` in the site's csrun.yaml."
    )
