"""Videos of episodes. Frames wait in a temporary file, so memory holds one at a time."""

import contextlib
import gzip
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from marl_wrappers.arrays.errors import require_extra
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import TimeStep
from marl_wrappers.experiments.writing import place_aside, replacing, writing

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

VIDEOS = "videos"
_FRAMES_PER_SECOND = 10
_MAX_CHANNELS = 4
_TEXT_MARGIN = 4
_TEXT_SCALE = 2


def require_video(mp4: bool) -> None:
    require_extra("PIL", "video")
    if mp4:
        require_extra("imageio_ffmpeg", "video").get_ffmpeg_exe()


def picture_of(env: Environment) -> "Picture":
    """What the environment renders, as an RGB image. Text is drawn."""
    from PIL import Image, ImageDraw, ImageFont

    shown = None
    with contextlib.suppress(NotImplementedError):
        shown = env.render()
    if isinstance(shown, str):
        font = ImageFont.load_default_imagefont()  # fixed width, so boards keep their columns
        text = shown.encode("latin-1", "replace").decode("latin-1")
        box = ImageDraw.Draw(Image.new("RGB", (1, 1))).multiline_textbbox((0, 0), text, font)
        image = Image.new("RGB", (int(box[2]) + 2 * _TEXT_MARGIN, int(box[3]) + 2 * _TEXT_MARGIN))
        ImageDraw.Draw(image).multiline_text((_TEXT_MARGIN, _TEXT_MARGIN), text, "white", font)
        size = image.width * _TEXT_SCALE, image.height * _TEXT_SCALE
        return image.resize(size, Image.Resampling.NEAREST)
    if not (isinstance(shown, np.ndarray) and shown.dtype == np.uint8 and shown.ndim in (2, 3)):
        raise ValueError(
            f"A video needs uint8 images or text, but {env} renders {shown!r:.60}. Give it a "
            "render_mode that returns them, or leave out --dump-gifs and --dump-mp4."
        )
    channels = np.atleast_3d(shown).shape[2]
    if not shown.size or channels > _MAX_CHANNELS:
        raise ValueError(
            f"A video needs images of shape (height, width), or with 1 to {_MAX_CHANNELS} "
            f"channels on a last axis, but {env} renders the shape {shown.shape}."
        )
    pixels = shown.reshape(shown.shape[:2]) if channels == 1 else shown
    return Image.fromarray(pixels).convert("RGB")


def set_later_videos_aside(folder: Path, rows: int) -> None:
    aside = place_aside(folder / VIDEOS)
    for path in (folder / VIDEOS).glob(f"episode-{'[0-9]' * 9}.*"):
        if int(path.name.removeprefix("episode-")[:9]) > rows:
            aside.mkdir(exist_ok=True)
            path.rename(aside / path.name)


class VideoRecorder:
    """A loop's observer that films one episode."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` does it)
        self._spool = gzip.GzipFile("", "wb", compresslevel=1, fileobj=self._file)
        self._sizes: list[tuple[int, int]] = []

    def observe_first(self, env: Environment, timestep: TimeStep) -> None:
        picture = picture_of(env)
        self._sizes.append(picture.size)
        with writing(self._folder / VIDEOS):
            self._spool.write(picture.tobytes())

    def observe(self, env: Environment, timestep: TimeStep, action: object) -> None:
        if action is not None:  # a closing turn shows nothing new
            self.observe_first(env, timestep)

    def get_metrics(self) -> dict[str, object]:
        return {}

    def save(self, row: int, gif: bool, mp4: bool) -> None:
        width, height = map(max, zip(*self._sizes, strict=True))
        stem = self._folder / VIDEOS / f"episode-{row:09d}"
        if gif:
            with replacing(stem.with_suffix(".gif"), self._folder) as draft:
                _write_gif(draft, self._frames((width, height)))
        if mp4:
            even = width + width % 2, height + height % 2  # as H.264 demands
            with replacing(stem.with_suffix(".mp4"), self._folder) as draft:
                _write_mp4(draft, self._frames(even), even)

    def _frames(self, size: tuple[int, int]) -> Iterator["Picture"]:
        from PIL import Image

        self._spool.close()
        self._file.seek(0)
        with gzip.GzipFile("", "rb", fileobj=self._file) as spool:
            for width, height in self._sizes:
                frame = Image.frombytes("RGB", (width, height), spool.read(3 * width * height))
                yield frame.crop((0, 0, *size))  # which pads with black

    def close(self) -> None:
        for file in (self._spool, self._file):
            with contextlib.suppress(OSError):  # the frames are no longer wanted
                file.close()


def _write_gif(path: Path, frames: Iterator["Picture"]) -> None:
    """Frame by frame, since Pillow's `save_all` keeps every frame until the end."""
    from PIL import GifImagePlugin, Image

    with path.open("wb") as file:
        for frame in frames:
            indexed = frame.quantize(method=Image.Quantize.FASTOCTREE)
            if not file.tell():
                file.writelines(GifImagePlugin.getheader(indexed.copy(), info={"loop": 0})[0])
            chunks = GifImagePlugin.getdata(
                indexed, duration=1000 // _FRAMES_PER_SECOND, include_color_table=True
            )
            file.writelines(chunks)
            chunks.clear()  # Pillow keeps the list until the next garbage collection
        file.write(b";")


def _write_mp4(path: Path, frames: Iterator["Picture"], size: tuple[int, int]) -> None:
    """Not through `imageio_ffmpeg.write_frames`, which ignores the encoder's exit status."""
    command = [
        require_extra("imageio_ffmpeg", "video").get_ffmpeg_exe(),
        *("-v", "error", "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "{}x{}".format(*size)),
        *("-r", str(_FRAMES_PER_SECOND), "-i", "-", "-pix_fmt", "yuv420p", str(path.resolve())),
    ]
    # In a session of its own, so that Ctrl-C lets it finish.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as encoder:
        for frame in frames:
            encoder.stdin.write(frame.tobytes())  # type: ignore[union-attr]
    if encoder.returncode:
        raise OSError(f"ffmpeg ended with status {encoder.returncode}")
