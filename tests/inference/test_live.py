"""Cameras and streams, against servers on loopback."""

import io
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import detector
from detector.inference.sources import live, receiver
from detector.runtime.addresses import without_secrets
from tests.inference.clips import av, cut, read_clip, write_clip
from tests.inference.finders import Finder, detections, predict_with, table  # noqa: F401
from tests.inference.servers import (
    LOGIN,
    RATE,
    Clock,
    RtspCamera,
    encode_to,
    http_server,
    number_in,
    numbered,
    send,
    send_mjpeg,
)

# ruff: noqa: F811
BOX = [[10, 5, 30, 25, 0.9, 1]]


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)


@pytest.fixture
def rtsp(tmp_path):
    camera = RtspCamera(tmp_path)
    camera.start()
    yield camera
    camera.stop()


def watching(act=lambda seen: None):
    """Return a model and the numbers of the frames that it has seen."""
    seen = []

    def find(image):
        seen.append(number_in(image))
        act(seen)
        return BOX

    return Finder(find), seen


def ctrl_c():
    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)


def assert_no_password(printed):
    files = [path for path in Path().rglob("*") if path.suffix != ".yml"]
    assert "s3cr" not in printed + "".join(map(str, files))
    assert not [path for path in files if path.is_file() and b"s3cr" in path.read_bytes()]


def test_rtsp_with_a_password_a_slow_model_and_ctrl_c(predict_with, rtsp):
    pytest.importorskip("trackers")

    def slowly(seen):
        sent.append(rtsp.clock.now())
        ctrl_c() if len(seen) == 13 else time.sleep(0.3)

    sent, (model, seen) = [], watching(slowly)
    keys = f"source=rtsp://{LOGIN}{rtsp.host}/cam", "track=true", "labels=yolo", "data.workers=2"
    printed = predict_with(model, *keys, status=130)
    assert sent[-1] - seen[-1] < RATE < (seen[-1] - seen[0]) / 3
    dropped, total = map(int, re.search(r"dropped (\d+) of (\d+) frames \(\d+%\)", printed).groups())
    assert total - dropped == 13 and total >= seen[-1] - seen[0]
    name, counts = f"rtsp_{rtsp.host.replace(':', '_')}", table("counts.csv")
    assert np.diff([row[1] for row in counts]).tolist() == np.diff(seen[:12]).tolist()
    assert np.diff([row[2] for row in counts]) == pytest.approx(np.diff(seen[:12]) / RATE, abs=0.05)
    assert table("tracks.csv") == [(name, 1, "car", counts[0][1], counts[-1][1])] and "Tracked 1 car" in printed
    assert len(read_clip(f"out/pictures/{name}.mp4")[0]) == len(detections()) == 12
    assert_no_password(printed)


def test_rtsp_refuses_a_wrong_password(predict_with, rtsp):
    printed = predict_with(watching()[0], f"source=rtsp://admin:s3cr-not@{rtsp.host}/cam", status=2)
    assert f"Cannot open rtsp://{rtsp.host}: Server returned 401" in printed and not Path("out").exists()
    assert_no_password(printed)


def test_rtsp_goes_on_after_the_server_restarts(rtsp):
    model, seen = watching()
    with closing(detector.stream(model, f"rtsp://{LOGIN}{rtsp.host}/cam")) as results:
        found = list(islice(results, 10))
        rtsp.stop()
        rtsp.start()
        restarted = rtsp.clock.now()
        while seen[-1] < restarted + 10:
            found.append(next(results))
    assert min(np.diff([one["time"] for one in found])) > 0 and min(np.diff([one["frame"] for one in found])) > 0
    assert found[-1]["time"] - found[0]["time"] == pytest.approx((seen[-1] - seen[0]) / RATE, abs=1.5)
    assert "path" not in found[-1] and number_in(np.asarray(found[-1]["image"]).transpose(2, 0, 1)) == seen[-1]


def test_mjpeg_has_the_times_at_which_it_came_and_its_thread_ends():
    (model, seen), clock, threads = watching(), Clock(rate=5), set(threading.enumerate())
    with http_server(lambda request: send_mjpeg(request, clock.ticks())) as (host, _):
        with closing(detector.stream(model, f"http://{LOGIN}{host}/video", frame_step=2)) as results:
            found = list(islice(results, 6))
        clock.stopped.set()
    assert all(one["frame"] % 2 == 0 for one in found)
    assert found[-1]["time"] - found[1]["time"] == pytest.approx((seen[-1] - seen[1]) / 5, rel=0.3)
    assert not [one for one in set(threading.enumerate()) - threads if "_receive" in one.name and one.is_alive()]


@pytest.mark.parametrize("fault", ["breaks again", "is gone", "falls silent"])
def test_reconnecting_is_bounded(predict_with, monkeypatch, fault):
    def answer(request):
        if request.headers["Authorization"] and connections and fault != "breaks again":
            return send(request, b"", 503)
        connections.extend([1] * bool(request.headers["Authorization"]))
        send_mjpeg(request, islice(clock.ticks(), 5))
        return clock.stopped.wait(20 * (fault == "falls silent" and len(connections)))

    monkeypatch.setattr(receiver, "_WAITS", (0, 0.1))
    monkeypatch.setattr(live, "_SILENCE", 1)
    clock, connections, (model, seen) = Clock(), [], watching()
    with http_server(answer) as (host, _):
        printed = predict_with(model, f"source=http://{LOGIN}{host}/a?pwd=s3cr", status=2)
        clock.stopped.set()
    assert f"Gave up on http://{host} after 2 attempts" in printed
    assert printed.count("Reconnecting") == len(connections) == (3 if fault == "breaks again" else 1)
    assert len(table("counts.csv")) == len(seen) == len(read_clip(next(Path("out/pictures").iterdir()))[0]) > 0
    assert_no_password(printed)


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_source_that_does_not_answer(monkeypatch, scheme):
    monkeypatch.setattr(live, "_SILENCE", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"{scheme}://{LOGIN}127.0.0.1:{silent.getsockname()[1]}/cam"
        with pytest.raises(detector.UserError, match="it does not answer") as raised:
            next(detector.stream(watching()[0], address))
    assert "s3cr" not in "".join(traceback.format_exception(raised.value)) and raised.value.__context__ is None


@pytest.mark.parametrize("name, has_size", [("a.mp4", True), ("a.mp4", False), ("a.mkv", False), ("a.ts", True)])
def test_a_recording_at_an_address_gives_every_frame_and_ends(predict_with, tmp_path, name, has_size):
    def answer(request):
        send(request, data if has_size else None)
        request.wfile.write(b"" if has_size else data)

    muxer = {"movflags": "faststart"} if name == "a.mp4" else None
    data = write_clip(tmp_path / name, list(map(numbered, range(12))), muxer=muxer).read_bytes()
    model, seen = watching()
    with http_server(answer) as (host, _):
        printed = predict_with(model, f"source=http://{host}/{name}")
    assert seen == list(range(12)) and "12 frames of 1 video" in printed and "dropped" not in printed


def test_a_cut_off_recording_at_an_address_fails_the_command(predict_with, tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (12, 32, 96, 3), np.uint8)
    cut(write_clip(tmp_path / "a.mp4", noise, muxer={"movflags": "faststart"}), 0.6)
    with http_server(lambda request: send(request, (tmp_path / "a.mp4").read_bytes())) as (host, _):
        assert "is cut off" in predict_with(watching()[0], f"source=http://{host}/a.mp4", status=2)
    assert 3 < len(table("counts.csv")) < 12


def test_an_mp4_from_a_server_without_ranges_names_the_remedy(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (20, 128, 128, 3), np.uint8)
    data = write_clip(tmp_path / "a.mp4", noise).read_bytes()
    with http_server(lambda request: send(request, data)) as (host, _):
        results = detector.stream(watching()[0], f"http://{host}/a.mp4")
        with pytest.raises(detector.UserError, match="download it first"):
            next(results)


def test_live_hls_which_comes_in_bursts_loses_few_frames():
    def answer(request):
        if request.path.endswith(".ts"):
            return send(request, segments[int(request.path[1:-3])])
        last = min(clock.now() + 1, len(segments))
        head = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{max(last - 3, 0)}\n"
        return send(request, (head + "".join(f"#EXTINF:1,\n{n}.ts\n" for n in range(last)[-3:])).encode())

    segments = []
    for first in range(0, 5 * RATE, RATE):
        with av.open(data := io.BytesIO(), "w", "mpegts") as container:
            list(encode_to(container, range(first, first + RATE)))
        segments.append(data.getvalue())
    (model, seen), clock = watching(lambda _: time.sleep(0.005)), Clock(rate=1)
    with http_server(answer) as (host, _), closing(detector.stream(model, f"http://{host}/a.m3u8")) as results:
        while not seen or seen[-1] < seen[0] + 2 * RATE:
            next(results)
    assert len(seen) > RATE


def test_https_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on the PATH")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=127.0.0.1"
    files = "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    (model, seen), data = watching(), write_clip(tmp_path / "a.mkv", [numbered(7)]).read_bytes()
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with http_server(lambda request: send(request, data), tls) as (host, asked):
        with pytest.raises(detector.UserError, match="SSL_CERT_FILE"):
            next(detector.stream(model, f"https://{LOGIN}{host}/a.mkv"))
        assert not asked
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert len(list(detector.stream(model, f"https://{host}/a.mkv"))) == 1 and seen == [7]


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.m3u8", "a.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{}/b.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile http://{}/b.ts\n",
        "http://{}/b.ts\n",
    ],
    ids=["HLS", "concat", "list"],
)
def test_a_local_playlist_fetches_nothing(tmp_path, name, text):
    with http_server(lambda request: send(request, b"")) as (host, asked):
        (tmp_path / name).write_text(text.format(host))
        with pytest.raises(detector.UserError):
            detector.predict(watching()[0], tmp_path / name)
    assert not asked


def test_a_remote_playlist_reads_no_local_file(tmp_path):
    clip = write_clip(tmp_path / "a.ts", [numbered(1)] * 3)
    text = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{clip}\n#EXT-X-ENDLIST\n"
    with http_server(lambda request: send(request, text.encode())) as (host, _), pytest.raises(detector.UserError):
        next(detector.stream(watching()[0], f"http://{host}/a.m3u8"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems name their cameras otherwise")
def test_a_number_is_a_camera_unless_a_folder_has_that_name(predict_with, monkeypatch, tmp_path):
    def open_camera(name, *more, **keys):
        if not name.startswith("/dev/"):
            return open_file(name, *more, **keys)
        if (name, more[1]) != ("/dev/video0", "v4l2"):
            raise FileNotFoundError(2, os.strerror(2))
        return open_file("testsrc=size=96x32:rate=25,format=yuyv422,realtime", format="lavfi")

    open_file = av.open
    monkeypatch.setattr(av, "open", open_camera)
    model, seen = watching(lambda seen: len(seen) == 4 and ctrl_c())
    assert "Stopped after 3 frames" in predict_with(model, "source=0", status=130)
    assert len(read_clip("out/pictures/camera_0.mp4")[0]) == 3
    with closing(detector.stream(model, 0)) as results:
        assert next(results)["image"].size == (96, 32)
    assert "Cannot open camera 1: No such file" in predict_with(model, "source=1", status=2)
    write_clip(tmp_path / "0/a.mp4", [numbered(9)])
    assert "1 frame of 1 video" in predict_with(model, "source=0") and seen[-1] == 9


def test_no_mistake_shows_the_password(run, trained):
    with http_server(lambda request: send(request, b"", 404)) as (host, _):
        address = f"http://{LOGIN}{host}/a,b?pwd=s3cr"
        for arguments in [[address], [f"--source={address}"], [f"source=x{address}"], ["-m", f"source={address}"]]:
            assert_no_password(printed := run("predict", f"checkpoint={trained}", *arguments, status=2))
            assert host in printed
        assert_no_password(run("predict", f"source={address}", "--cfg") + run(address, status=2))
        for call, source in (detector.predict, address), (detector.stream, [address]), (detector.stream, Path(address)):
            with pytest.raises(detector.UserError, match=host) as raised:
                list(call(trained, source))
            assert_no_password(str(raised.value))


@pytest.mark.parametrize(
    "rest, shown",
    [
        ("a:p@ss@127.0.0.1:554/x", "127.0.0.1:554"),
        ("127.0.0.1/user=a&password=pw&channel=1", "127.0.0.1"),
        ("a:pw@[::1]:554", "[::1]:554"),
        ("a:12/pw@127.0.0.1/x", "..."),
        ("a:p@w#d@127.0.0.1", "..."),
        ("127.0.0.1/x?pwd=p@w", "..."),
        ("a:pw", "..."),
    ],
)
def test_an_address_is_shown_up_to_its_host(rest, shown):
    assert without_secrets(f"source=rtsp://{rest}") == f"source=rtsp://{shown}"
