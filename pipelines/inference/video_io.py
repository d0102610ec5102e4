"""Video decoding and encoding with PyAV. Images are (height, width, 3) uint8 RGB."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple, Self, cast

import numpy as np

from pipelines.storage import filesystem
from yolo_core.errors import UserError

try:
    import av
    from av.video.reformatter import ColorRange, Colorspace
except ImportError:
    raise UserError("video needs PyAV: install yolo-ray with its `video` extra") from None

ENCODER_OPTIONS = {"preset": "veryfast", "crf": "21"}
_READ_BUFFER_BYTES = 4 << 20  # on S3, each read is a request
_DEFAULT_FRAME_RATE = Fraction(25)
_FORMATS_WITH_STORED_DURATION = ("matroska,webm", "flv", "asf")  # in others, FFmpeg may estimate it from the file
_DURATION_TOLERANCE_FRAMES = 2.5


class DisplayOrientation(NamedTuple):
    """The rotation or mirroring that a camera stores as metadata: a transposition, followed by flips."""

    is_transposed: bool = False
    flips_x: bool = False
    flips_y: bool = False

    @classmethod
    def from_frame(cls, video_frame: "av.VideoFrame") -> Self:
        side_data = video_frame.side_data.get("DISPLAYMATRIX")
        if side_data is None:
            return cls()
        (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
        if abs(x_to_y) > abs(x_to_x):
            return cls(is_transposed=True, flips_x=y_to_x < 0, flips_y=x_to_y < 0)
        return cls(flips_x=x_to_x < 0, flips_y=y_to_y < 0)

    def orient_image(self, image: np.ndarray) -> np.ndarray:
        if self.is_transposed:
            image = image.swapaxes(0, 1)
        return np.ascontiguousarray(image[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1])


class DecodedFrame(NamedTuple):
    frame_index: int
    timestamp: int
    """Since the first frame, in units of `VideoReader.time_base`."""
    video_frame: "av.VideoFrame"
    orientation: DisplayOrientation

    def to_oriented_image(self) -> np.ndarray:
        return self.orientation.orient_image(self.video_frame.to_ndarray(format="rgb24"))


class VideoReader:
    """Decodes the first video stream of a container."""

    def __init__(self, uri: str, container: "av.container.InputContainer") -> None:
        self.uri = uri
        self.stream = container.streams.video[0]
        self.stream.codec_context.thread_type = "AUTO"
        self.frame_rate = self.stream.average_rate or self.stream.guessed_rate or _DEFAULT_FRAME_RATE
        self.time_base = self.stream.time_base or 1 / self.frame_rate
        """Seconds per timestamp unit."""
        duration_seconds = (container.duration or 0) / av.time_base
        self.expected_frame_count = self.stream.frames or round(duration_seconds * self.frame_rate)
        self.frame_errors: list[str] = []
        """One message for each lost frame, once `read_frames` is exhausted."""
        self._container = container
        self._min_packet_seconds = self._max_packet_seconds = 0.0

    def read_frames(self) -> Iterator[DecodedFrame]:
        """Timestamps are preserved, for variable frame rates. Missing or non-increasing ones are extrapolated."""
        frame_duration = max(1, round(1 / (self.frame_rate * self.time_base)))
        first_pts, timestamp, orientation = 0, -1, DisplayOrientation()
        for frame_index, video_frame in enumerate(self._decode_packets()):
            pts = video_frame.pts or 0
            if frame_index == 0:
                first_pts, orientation = pts, DisplayOrientation.from_frame(video_frame)
            stored_timestamp = pts - first_pts
            timestamp = stored_timestamp if stored_timestamp > timestamp else timestamp + frame_duration
            yield DecodedFrame(frame_index, timestamp, video_frame, orientation)

    def _decode_packets(self) -> Iterator["av.VideoFrame"]:
        """Skip corrupt packets, and record the lost frames in `frame_errors`."""
        stored_count = visible_count = decoded_count = 0
        has_corrupt_data = False
        try:
            for packet in self._demux_video_packets():
                if packet.size:  # the last packet is empty, and flushes the decoder
                    stored_count += 1
                    visible_count += not packet.is_discard  # a trimmed file stores frames that it does not show
                if packet.is_corrupt:
                    has_corrupt_data = True
                    continue
                try:
                    video_frames = self.stream.decode(packet)
                except av.InvalidDataError:
                    has_corrupt_data = True
                    continue
                decoded_count += len(video_frames)
                yield from video_frames
        except av.InvalidDataError:
            has_corrupt_data = True
        if has_corrupt_data:  # the frames that depend on a corrupt packet are lost too
            self.frame_errors += ["corrupt frame"] * max(1, visible_count - decoded_count)
        truncation_error = f"the file is truncated after {stored_count} frames"
        self.frame_errors += [truncation_error] * self._count_missing_frames(stored_count)

    def _demux_video_packets(self) -> Iterator["av.Packet[av.VideoStream]"]:
        """Also track the time range of all streams, because the container's duration is that of the longest."""
        for packet in self._container.demux():
            if packet.pts is not None:
                start_seconds = float(packet.pts * packet.time_base)
                end_seconds = start_seconds + float((packet.duration or 0) * packet.time_base)
                self._min_packet_seconds = min(self._min_packet_seconds, start_seconds)
                self._max_packet_seconds = max(self._max_packet_seconds, end_seconds)
            if packet.stream is self.stream:
                yield cast("av.Packet[av.VideoStream]", packet)

    def _count_missing_frames(self, stored_count: int) -> int:
        """Compare the demuxed packets with the header's frame count, or else with its duration."""
        if self.stream.frames:
            return max(0, self.stream.frames - stored_count)
        if self._container.format.name not in _FORMATS_WITH_STORED_DURATION:
            return 0
        end_seconds = (self._container.duration or 0) / av.time_base
        demuxed_seconds = self._max_packet_seconds - self._min_packet_seconds  # audio may start before 0
        if (end_seconds - demuxed_seconds) * self.frame_rate < _DURATION_TOLERANCE_FRAMES:
            return 0
        start_seconds = float((self.stream.start_time or 0) * self.time_base)
        return max(1, round((end_seconds - start_seconds) * self.frame_rate) - stored_count)


class VideoWriter:
    """Encodes H.264 with the frame rate, time base and pixel aspect ratio of `source`."""

    def __init__(self, container: "av.container.OutputContainer", source: VideoReader, width: int, height: int) -> None:
        """`width` and `height` are those of the oriented images."""
        self._container = container
        self._time_base = source.time_base
        self._stream = container.add_stream("libx264", source.frame_rate, ENCODER_OPTIONS)
        codec = self._stream.codec_context
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.thread_type = "yuv420p", "AUTO"
        codec.colorspace, codec.color_range = Colorspace.ITU709, ColorRange.MPEG
        self._stream.time_base = codec.time_base = source.time_base
        if aspect_ratio := source.stream.sample_aspect_ratio:
            is_rotated = width != source.stream.codec_context.width
            codec.sample_aspect_ratio = 1 / aspect_ratio if is_rotated else aspect_ratio

    def convert_image(self, image: np.ndarray, timestamp: int) -> "av.VideoFrame":
        """Convert `image` to the encoder's pixel format. Thread-safe."""
        bottom_padding, right_padding = image.shape[0] % 2, image.shape[1] % 2
        if bottom_padding or right_padding:  # yuv420p, which every player supports, needs an even width and height
            image = np.pad(image, [(0, bottom_padding), (0, right_padding), (0, 0)], "edge")
        video_frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
            format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        video_frame.pts, video_frame.time_base = timestamp, self._time_base
        return video_frame

    def write_frame(self, video_frame: "av.VideoFrame") -> None:
        self._container.mux(self._stream.encode(video_frame))

    def flush_encoder(self) -> None:
        self._container.mux(self._stream.encode())


@contextlib.contextmanager
def open_video(uri: str) -> Iterator[VideoReader]:
    """FFmpeg gets a file object and no protocols, so it never treats a name as a URL or follows a playlist."""
    file_system, path = filesystem.resolve_uri(uri)
    options = {"protocol_whitelist": "none"}
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(file_system.open_input_file(path))
            container = stack.enter_context(
                av.open(file, "r", container_options=options, buffer_size=_READ_BUFFER_BYTES)
            )
        except (av.FFmpegError, OSError) as error:
            raise UserError(f"{uri} is not a complete, readable video: {error.strerror or error}") from None
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise UserError(f"{uri} has no video stream that FFmpeg can decode")
        yield VideoReader(uri, container)


@contextlib.contextmanager
def create_video_container(uri: str) -> Iterator["av.container.OutputContainer"]:
    """The file appears at `uri` only if the block succeeds."""
    with filesystem.atomic_write_path(uri) as path, av.open(path, "w", options={"movflags": "faststart"}) as container:
        yield container
