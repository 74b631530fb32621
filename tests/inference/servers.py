"""Cameras on loopback. Each frame shows its own number."""

import base64
import io
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import numpy as np
import pytest
from PIL import Image

from tests.inference.clips import av, reformat

RATE, PASSWORD = 25, "s3cr@t"
LOGIN = "admin:s3cr%40t@"


def numbered(number):
    bits = (number >> np.arange(12) & 1).astype(np.uint8) * 255
    return np.broadcast_to(bits.repeat(8)[None, :, None], (32, 96, 3)).copy()


def number_in(image):
    """Read it from a tensor [3, H, W]."""
    return sum(1 << place for place, level in enumerate(image[0, 16, 4::8].tolist()) if level > 127)


class Clock:
    """A camera's frames go by whether or not anyone watches."""

    def __init__(self, rate=RATE):
        self.rate, self.start, self.stopped = rate, time.monotonic(), threading.Event()

    def now(self):
        return int((time.monotonic() - self.start) * self.rate)

    def ticks(self):
        for number in count(self.now() + 1):
            if self.stopped.wait(self.start + number / self.rate - time.monotonic()):
                return
            yield number


@contextmanager
def http_server(answer, tls=None):
    """Yield the address and the paths that are asked for. `answer` takes the request."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            with suppress(ConnectionError):
                answer(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def send(request, data, status=200, **headers):
    request.send_response(status)
    for name, value in (headers if data is None else {"Content_Length": len(data)} | headers).items():
        request.send_header(name.replace("_", "-"), value)
    request.end_headers()
    request.wfile.write(data or b"")


def send_mjpeg(request, numbers):
    if request.headers["Authorization"] != "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode():
        return send(request, b"", 401, WWW_Authenticate='Basic realm="camera"')
    send(request, None, Content_Type="multipart/x-mixed-replace; boundary=frame")
    for number in numbers:
        Image.fromarray(numbered(number)).save(jpeg := io.BytesIO(), "JPEG")
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
        request.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
    return None


def encode_to(container, numbers):
    options = {"tune": "zerolatency", "g": "5", "threads": "1", "preset": "ultrafast"}
    stream = container.add_stream("libx264", RATE, options, width=96, height=32)
    for number in numbers:
        frame = reformat(av.VideoFrame.from_ndarray(numbered(number), "rgb24"), format="yuv420p")
        frame.pts = number
        container.mux(stream.encode(frame))
        yield number


class RtspCamera:
    """MediaMTX, with a password for readers, and a thread that publishes to it."""

    def __init__(self, folder):
        if not shutil.which("mediamtx"):
            pytest.skip("mediamtx is not on the PATH")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.host, self.clock = f"127.0.0.1:{self._port}", Clock()
        users = [
            {"user": "any", "permissions": [{"action": "publish"}]},
            {"user": "admin", "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ]
        config = {"rtspAddress": self.host, "rtspTransports": ["tcp"], "rtspAuthMethods": ["digest"]}
        config |= {"authInternalUsers": users, "paths": {"cam": None}, "logLevel": "info"}
        self._config = folder / "mediamtx.yml"
        self._config.write_text(json.dumps(config | dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)))

    def start(self):
        self._server = subprocess.Popen(["mediamtx", self._config], stdout=subprocess.PIPE, text=True)
        self._wait_for("[RTSP] listener opened")
        self._publisher = threading.Thread(target=self._publish, daemon=True)
        self._publisher.start()
        self._wait_for("is publishing")

    def stop(self):
        self._server.kill()
        self._server.communicate()
        self._publisher.join()

    def _wait_for(self, text):
        deadline = threading.Timer(30, self._server.kill)
        deadline.start()
        lines = []
        for line in self._server.stdout:
            if text in line:
                return deadline.cancel()
            lines.append(line)
        deadline.cancel()
        raise AssertionError("".join(lines))

    def _publish(self):
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(f"rtsp://{self.host}/cam", "w", "rtsp", options) as container:
            for _ in encode_to(container, self.clock.ticks()):
                pass
