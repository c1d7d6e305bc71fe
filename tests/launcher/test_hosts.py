"""The programs that `ringlet.launch` is for: a Jupyter kernel, and the Gradio page of examples/."""

import concurrent.futures
import re
import socket

import imageio.v3 as imageio
import psutil
import pytest
import torch

from ringlet.shapes.model import ShapesPipeline
from tests.support.commands import started
from tests.support.generating import ON_CPU
from tests.support.owners import ROOT, has_ended, wait_until
from tests.support.pictures import drawn

SMALL = {"height": 32, "width": 32, "num_inference_steps": 2}


def assert_draws(file, prompt, seed):
    expected = drawn(ShapesPipeline.trained(), prompt, seed, **SMALL)[0]
    assert (torch.tensor(imageio.imread(file)) - expected).abs().max() < 0.6


def test_the_web_page_serves_several_visitors_and_a_bad_prompt(tmp_path):
    gradio_client = pytest.importorskip("gradio_client")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = ON_CPU | {"GRADIO_SERVER_PORT": str(port), "GRADIO_TEMP_DIR": str(tmp_path)}
    with started(ROOT / "examples/web_page.py", "--ranks=2", cwd=tmp_path, env=env) as server:
        wait_until(lambda: server.wait(0) is not None or _listens(port))
        assert server.wait(0) is None, server.stderr.read_text()
        client = gradio_client.Client(
            f"http://127.0.0.1:{port}", download_files=tmp_path, analytics_enabled=False
        )
        with pytest.raises(gradio_client.exceptions.AppError, match="prompt is 'a cat'"):
            client.predict("a cat", 32, 2, 0, api_name="/draw")
        requests = [("a red circle", 0), ("a blue ring", 1), ("a green cross", 2)]
        jobs = [client.submit(text, 32, 2, seed, api_name="/draw") for text, seed in requests]
        concurrent.futures.wait([job.future for job in jobs])
        for job, request in zip(jobs, requests, strict=True):
            assert_draws(job.result(), *request)
        client.close()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


_LAUNCHING = """
import torch, ringlet

def model():  # A rank can't import what a cell has defined.
    from ringlet.shapes.model import ShapesPipeline
    return ShapesPipeline.trained()

pipe = ringlet.launch(model, ringlet.ContextParallelConfig(ulysses_degree=2))
"""
_ENDLESS = """
def report(pipe, step, *_):
    print("step", step, flush=True)
    return {}

pipe("a red circle", height=32, width=32, num_inference_steps=10**6, callback_on_step_end=report)
"""
_DRAWING = f"""
output = pipe("a blue ring", torch.manual_seed(1), output_type="pil", **{SMALL})
output.images[0].save("ring.png")
pipe
"""


def test_a_jupyter_kernel_is_interrupted_draws_again_and_is_killed(tmp_path):
    manager = pytest.importorskip("jupyter_client").KernelManager(
        transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json")
    )
    manager.start_kernel(cwd=tmp_path, env=ON_CPU | {"IPYTHONDIR": str(tmp_path)})
    client, shown = manager.blocking_client(), []

    def watch(message):
        shown.append(text := str(message["content"]))
        if re.search(r"step 2\b", text):
            manager.interrupt_kernel()

    def run(cell):
        return client.execute_interactive(cell, output_hook=watch, stop_on_error=False)["content"]

    try:
        client.start_channels()
        client.wait_for_ready()
        assert run(_LAUNCHING)["status"] == "ok", shown
        ranks = psutil.Process(manager.provisioner.pid).children()
        assert run(_ENDLESS)["ename"] == "KeyboardInterrupt"
        assert run(_DRAWING)["status"] == "ok", shown
        assert "2/2" in str(shown) and "<launched pipeline>" in str(shown)
        assert_draws(tmp_path / "ring.png", "a blue ring", 1)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(ranks) == 2
    wait_until(lambda: all(map(has_ended, ranks)))
