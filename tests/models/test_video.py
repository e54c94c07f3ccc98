from fractions import Fraction

import numpy as np
import pytest

import stereosr_models as sm
from tests.support.scenes import bilinear_network

av = pytest.importorskip("av")
TIMES = [0, 40, 80, 200, 240, 400]
"""Milliseconds: a variable frame rate."""
LEFT, RIGHT = (200, 40, 60), (30, 90, 220)


def make_video(path, colours=(LEFT, RIGHT), times=TIMES, pixel_format="yuv420p", sound=True):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, options={"crf": "0"})
        stream.width, stream.height, stream.pix_fmt = 32 * len(colours), 16, pixel_format
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if sound:
            track = container.add_stream("aac", rate=16000, layout="mono")
            samples = av.AudioFrame.from_ndarray(np.sin(np.arange(7000, dtype=np.float32) / 9)[None], "fltp", "mono")
            samples.rate, samples.pts = 16000, 0
            container.mux(track.encode(samples) + track.encode())
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.hstack([np.full((16, 32, 3), c, np.uint8) for c in colours]), "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    with av.open(path) as container:
        packets = container.demux(audio=0) if container.streams.audio else ()
        sound = [(round(packet.pts * packet.time_base, 2), bytes(packet)) for packet in packets if packet.size]
    return frames, sound


def colours(frame, parts):
    return [np.median(part, (0, 1)) for part in np.hsplit(frame.to_ndarray(format="rgb48le") / 257, parts)]


def upscale(*paths, **options):
    return sm.upscale(*paths, output=paths[0].parent / "out", weights=bilinear_network(), **options)[0]


@pytest.mark.parametrize(("suffix", "pixel_format"), [("mp4", "yuv420p"), ("mkv", "yuv420p10le"), ("mov", "yuv420p")])
def test_timing_sound_colour_and_depth_are_kept(tmp_path, suffix, pixel_format):
    source = make_video(tmp_path / f"clip.{suffix}", pixel_format=pixel_format)
    (target,) = upscale(source, layout="side-by-side").outputs
    (frames, sound), (original_frames, original_sound) = read(target), read(source)
    assert target.name == source.name
    assert [(f.width, f.height, f.format.name) for f in frames] == [(128, 32, pixel_format)] * len(TIMES)
    assert [frame.time for frame in frames] == pytest.approx([frame.time for frame in original_frames], abs=1e-3)
    assert len(sound) > 5
    assert sound == original_sound
    np.testing.assert_allclose(colours(frames[-1], 2), colours(original_frames[-1], 2), atol=3)
    assert upscale(source, layout="side-by-side").already_done


def test_one_video_to_two_and_back(tmp_path):
    two = upscale(make_video(tmp_path / "clip.mp4"), layout="side-by-side", form="files").outputs
    assert [path.name for path in two] == ["clip_L.mp4", "clip_R.mp4"]
    assert read(two[0])[1] == read(two[1])[1] != []
    (anaglyph,) = upscale(*two, form="anaglyph").outputs
    np.testing.assert_allclose(colours(read(anaglyph)[0][0], 1), [(LEFT[0], *RIGHT[1:])], atol=7)


def test_faults_leave_no_file(tmp_path):
    left = make_video(tmp_path / "a.mp4", [LEFT])
    short = make_video(tmp_path / "b.mp4", [RIGHT], TIMES[:4], sound=False)
    (tmp_path / "c.mp4").write_bytes(b"not a video")
    for paths, options, cause in [
        ((left, short), {}, "differ in length: 6 and 4 frames"),
        ((left,), {}, "or a layout"),
        ((left,), {"layout": "over-under", "form": "mpo"}, "cannot be written as mpo"),
        ((tmp_path / "c.mp4",), {"layout": "over-under"}, "cannot convert .*c.mp4: Invalid data"),
    ]:
        with pytest.raises(ValueError, match=cause):
            upscale(*paths, **options)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("suffix", "sound"), [("wmv", "wmav2"), ("avi", "pcm_mulaw"), ("avi", "adpcm_ima_wav")])
def test_sound_that_matroska_cannot_hold_becomes_flac(tmp_path, suffix, sound):
    def samples(path):
        with av.open(path) as container:
            resampler = av.AudioResampler("flt")
            return np.hstack(
                [part.to_ndarray()[0] for f in container.decode(audio=0) for part in resampler.resample(f)]
            )

    with av.open(source := tmp_path / f"clip.{suffix}", "w") as container:
        stream = container.add_stream("wmv2", rate=25, width=64, height=16)
        track = container.add_stream(sound, rate=16000, layout="mono", bit_rate=32000)
        tone = av.AudioFrame.from_ndarray(np.sin(np.arange(9000, dtype=np.float32) / 9)[None] / 2, "fltp", "mono")
        tone.rate, tone.pts = 16000, 0
        container.mux(track.encode(tone) + track.encode())
        frames = [av.VideoFrame.from_ndarray(np.zeros((16, 64, 3), np.uint8), "rgb24") for _ in range(3)]
        container.mux([packet for frame in (*frames, None) for packet in stream.encode(frame)])
    for target in upscale(source, layout="side-by-side", form="files").outputs:
        np.testing.assert_allclose(samples(target), samples(source), atol=1e-4)


def test_untagged_hd_keeps_the_colours_that_players_show(tmp_path):
    source = make_video(tmp_path / "clip.mp4", [LEFT] * 40, TIMES[:1], sound=False)
    (target,) = upscale(source, layout="over-under").outputs
    shown = [read(path)[0][0].to_ndarray(format="rgb24", src_colorspace="ITU709")[4, 4] for path in (source, target)]
    np.testing.assert_allclose(*shown, atol=3)
