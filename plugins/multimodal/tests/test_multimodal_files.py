"""Files as people save them, and URLs. Every URL names a server that the test has started."""

import base64
import contextlib
import io
import random
import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from PIL import Image

from corellm_multimodal._images import read_image
from corellm_multimodal._options import Options
from corellm_multimodal._recordings import read_audio, read_video
from corellm_multimodal._sources import Sources, is_public


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def pixels(source):
    return np.asarray(read_image(source, 10_000)).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_threads_may_share_an_image_whose_file_is_not_yet_read(kind):
    content = saved(Image.frombytes("RGB", (600, 600), random.Random(0).randbytes(1080000)), kind)
    expected = Image.open(io.BytesIO(content)).tobytes()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            shared = [Image.open(io.BytesIO(content))] * 4
            assert {each.tobytes() for each in pool.map(read_image, shared, [10**6] * 4)} == {
                expected
            }


def test_transparency_shows_white():
    image = Image.new("RGBA", (2, 1))
    image.putpixel((1, 0), (255, 0, 0, 128))
    assert pixels(saved(image)).tolist() == [[[255, 255, 255], [255, 127, 127]]]


def test_a_palette_with_a_transparent_colour():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([9, 9, 9, 10, 20, 30])
    assert pixels(saved(image, "GIF", transparency=0)).tolist() == [[[255] * 3, [10, 20, 30]]]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_of_grey(kind):
    image = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert pixels(saved(image, kind))[0, :, 0].tolist() == [0, 100, 255]


def test_a_photo_that_is_stored_on_its_side():
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    (exif := Image.Exif())[0x0112] = 6
    content = saved(Image.fromarray(np.rot90(upright)), "JPEG", exif=exif, quality=100)
    for source in content, Image.open(io.BytesIO(content)):
        assert np.abs(pixels(source) - upright).max() < 4


def test_cmyk():
    assert (
        np.abs(
            pixels(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG"))[0, 0] - [0, 255, 255]
        ).max()
        < 4
    )


def test_an_image_past_the_limit_is_refused_by_its_header():
    content = saved(Image.new("1", (200, 200)))
    with pytest.raises(ValueError, match="200 x 200 pixels, and max_image_pixels is 10000"):
        pixels(content[:48])
    with pytest.raises(ValueError, match="none of JPEG"):
        pixels(saved(Image.new("RGB", (4, 4)), "EPS"))


def film(frames, rate=10, container="mp4"):
    with av.open(file := io.BytesIO(), "w", container) as out:
        stream = out.add_stream("mpeg4", rate, width=32, height=16)
        for number in range(frames):
            grey = np.full((16, 32, 3), 5 * number, np.uint8)
            out.mux(stream.encode(av.VideoFrame.from_ndarray(grey, "rgb24")))
        out.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(("most", "indices"), [(32, [0, 8, 16, 23, 31, 39]), (2, [0, 39])])
def test_a_video_is_sampled_evenly(most, indices):
    frames, about = read_video(film(40), Options(max_video_frames=most), fps=1.5)
    assert (about["frames_indices"], about["fps"], about["total_num_frames"]) == (indices, 10, 40)
    assert np.abs(frames.mean(axis=(1, 2, 3)) - 5 * np.array(indices)).max() < 4


def test_videos_past_the_limits(picture):
    with pytest.raises(ValueError, match="max_image_pixels is 100"):
        read_video(film(2), Options(max_image_pixels=100), 2)
    with pytest.raises(ValueError, match=r"max_video_frames \(2\)"):
        read_video([picture()] * 3, Options(max_video_frames=2), 2)
    with pytest.raises(ValueError, match="frames of one size"):
        read_video([picture(), picture(8, 8)], Options(), 2)
    with pytest.raises(ValueError, match="has no audio"):
        read_audio(film(2), 16000, 10**6)


def test_a_playlist_is_not_followed(site):
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{site.url}/part.ts\n#EXT-X-ENDLIST\n"
    with pytest.raises(ValueError, match="cannot be decoded"):
        read_video(playlist.encode(), Options(), 2)
    assert "/part.ts" not in site.asked


def test_a_damaged_file_is_read_or_refused(picture):
    draw, refused = random.Random(0), 0
    readers = [(saved(picture(), kind), pixels) for kind in ("PNG", "JPEG", "GIF", "WEBP", "TIFF")]
    for content, read in [*readers, (film(6), lambda data: read_video(data, Options(), 2))] * 40:
        damaged = bytearray(content[: draw.choice([None, draw.randrange(1, len(content))])])
        for _ in range(3):
            damaged[draw.randrange(min(len(damaged), draw.choice([100, 10**6])))] = draw.randrange(
                256
            )
        try:
            read(bytes(damaged))
        except ValueError:
            refused += 1
    assert 60 < refused < 240


def test_the_rule_for_addresses():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1"
    private += " ::1 :: fe80::1 fd00::1 ff0e::1 ::ffff:10.0.0.1 2002:7f00:1:: 64:ff9b::a00:1"
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34"]))


def redirect(to):
    def answer(handler):
        handler.send_response(302)
        handler.send_header("Location", to)
        handler.end_headers()

    return answer


def endless(pause):
    def answer(handler):
        handler.send_response(200)
        handler.end_headers()
        with contextlib.suppress(OSError):
            while True:
                handler.wfile.write(b"x" * 100)
                time.sleep(pause)

    return answer


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
def test_loopback_is_refused_by_default(site, host):
    with pytest.raises(ValueError, match=r"private address|cannot be fetched \(Invalid"):
        Sources(Options()).read(f"http://{host}:{site.server_port}/hidden")
    assert "/hidden" not in site.asked


def test_a_listed_host_and_its_redirects(site):
    def read(path, **limits):
        return Sources(Options(allowed_media_domains=["127.0.0.1"], **limits)).read(site.url + path)

    site.pages |= {"/a": b"content", "/near": redirect("/a"), "/loop": redirect("/loop")}
    site.pages |= {"/far": redirect(f"http://localhost:{site.server_port}/hidden")}
    site.pages |= {"/file": redirect("file:///a"), "/slow": endless(0.05), "/big": endless(0)}
    assert read("/near") == b"content"
    for path, limits, message in [
        ("/far", {}, "'localhost' is not in allowed_media_domains"),
        ("/file", {}, "not in allowed_media_domains"),
        ("/loop", {}, "redirects more than 5 times"),
        ("/absent", {}, "status 404"),
        ("/slow", {"media_timeout": 0.3}, "media_timeout"),
        ("/big", {"max_media_bytes": 1000}, "max_media_bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(path, **limits)
    assert "/hidden" not in site.asked


def test_files_only_under_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "my images").mkdir()
    (allowed / "a.png").write_bytes(b"inside")
    (secret := tmp_path / "secret.png").write_bytes(b"outside")
    (allowed / "link.png").symlink_to(secret)
    sources = Sources(Options(allowed_local_media_path=str(allowed)))
    assert sources.read((allowed / "a.png").as_uri()) == b"inside"
    for path in secret, allowed / "link.png", allowed / ".." / "secret.png", tmp_path / "absent":
        with pytest.raises(ValueError, match="lies outside"):
            sources.read(f"file://{path}")
    with pytest.raises(ValueError, match="needs allowed_local_media_path"):
        Sources(Options()).read((allowed / "a.png").as_uri())
    with pytest.raises(ValueError, match="must begin with https"):
        sources.read(str(allowed / "a.png"))


def test_base64_as_people_write_it():
    content, sources = bytes(range(256)), Sources(Options())
    forms = (
        base64.b64encode(content),
        base64.encodebytes(content),
        base64.urlsafe_b64encode(content),
    )
    for text in (*forms, forms[0].rstrip(b"=")):
        assert sources.read(f"data:image/png;base64,{text.decode()}") == content
    with pytest.raises(ValueError, match="must have the form"):
        sources.read("data:image/png,abc")
