"""Runs an exported model where people use it, for the tests and for tools/export_table.py.

Each function takes the model's file and a list of (N, C, H, W) arrays, and returns the outputs.
`make runtimes` installs ONNX Runtime 1.17 and onnxruntime-web.
"""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from lmlt_arch.analysis.bench.peers import import_openvino

Arrays = list[Any]

TOOLS = Path(__file__).resolve().parent
OLD_PYTHON = TOOLS.parent / ".venv/runtimes/bin/python"
WEB = TOOLS.parent / ".venv/runtimes/node_modules/onnxruntime-web/dist"
_IN_OLD_PYTHON = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
with numpy.load("in.npz") as inputs:
    numpy.savez("out.npz", *(session.run(None, {"input": x})[0] for x in inputs.values()))
"""
_CHROMIUM = """chromium --headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader
--no-first-run --disable-background-networking --disable-component-update --disable-sync
--disable-quic --no-proxy-server"""
_PATIENCE = 1800  # seconds for one image, since WebGPU in software is slow


def onnx_runtime(model: Path, inputs: Arrays) -> Arrays:
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    return [session.run(None, {"input": images})[0] for images in inputs]


def onnx_runtime_1_17(model: Path, inputs: Arrays) -> Arrays:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "in.npz"), *inputs)
        subprocess.run([OLD_PYTHON, "-c", _IN_OLD_PYTHON, model.resolve()], cwd=folder, check=True)
        with np.load(Path(folder, "out.npz")) as outputs:
            return list(outputs.values())


def openvino(model: Path, inputs: Arrays) -> Arrays:
    core = import_openvino().Core()
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [compiled(images)[0] for images in inputs]


def ncnn(model: Path, inputs: Arrays, vulkan: bool = False, half: bool = False) -> Arrays:
    """With `half`, ncnn computes in float16 where the device can, as it does by default."""
    import ncnn

    def run(image: Any) -> Any:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            return np.array(extractor.extract("out0")[1])

    if vulkan and not ncnn.get_gpu_count():
        raise RuntimeError("There is no Vulkan device, so ncnn would run on the CPU.")
    with ncnn.Net() as net:
        net.opt.use_vulkan_compute = vulkan
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
        net.load_param(str(model))
        net.load_model(str(model.with_suffix(".bin")))
        return [np.stack([run(image) for image in images]) for images in inputs]


def browser(model: Path, inputs: Arrays, provider: str, bundle: str = "ort.min.mjs") -> Arrays:
    """Serves a page on this machine alone, which headless Chromium runs and which posts back."""
    posted: queue.Queue[tuple[str, bytes]] = queue.Queue()

    class Handler(SimpleHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            posted.put((self.path, body))

        def log_message(self, *_: Any) -> None:
            pass

    def report_exit(chromium: subprocess.Popen[bytes]) -> None:
        posted.put(("/error", f"Chromium ended with status {chromium.wait()}.".encode()))

    def receive() -> Any:
        path, body = posted.get(timeout=_PATIENCE)
        if path == "/error":
            raise RuntimeError(body.decode())
        shape = json.loads(f"[{path.removeprefix('/output/')}]")
        return np.frombuffer(body, np.float32).reshape(shape).copy()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        for file in (*WEB.iterdir(), TOOLS / "browser.html"):
            (folder / file.name).symlink_to(file)
        shutil.copy(model, folder / "model.onnx")
        for index, images in enumerate(inputs):
            images.tofile(folder / f"{index}.raw")
        job = {"provider": provider, "bundle": bundle, "shapes": [x.shape for x in inputs]}
        (folder / "job.json").write_text(json.dumps(job))

        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=name)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            command = [*_CHROMIUM.split(), f"--user-data-dir={folder / 'profile'}"]
            if os.geteuid() == 0:  # as root, Chromium does not start otherwise
                command.append("--no-sandbox")
            command.append(f"http://127.0.0.1:{server.server_port}/browser.html")
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as chromium:
                threading.Thread(target=report_exit, args=[chromium], daemon=True).start()
                try:
                    return [receive() for _ in inputs]
                finally:
                    chromium.terminate()
                    server.shutdown()
