"""A cell in a real Jupyter kernel."""

import sys

import pytest

CELL = """
import sys
sys.path[:] = {path!r}
import dtrainer as dt
from toys import Scalar, numbers

dt.Trainer("run", max_epochs=2, resume="restart", device="cpu").fit(Scalar(), numbers(6, 1), numbers(3, 1))
"""


@pytest.mark.slow
def test_the_bars_are_one_output_that_is_updated_and_the_cell_can_run_again(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        for _ in range(2):
            messages = []
            reply = client.execute_interactive(CELL.format(path=sys.path), output_hook=messages.append, timeout=120)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

    kinds = [message["msg_type"] for message in messages if "display" in message["msg_type"]]
    pages = [message["content"]["data"]["text/html"] for message in messages if "display" in message["msg_type"]]
    assert kinds[0] == "display_data" and set(kinds[1:]) == {"update_display_data"}
    assert any("Validation" in page and page.count("<progress") == 3 for page in pages)
    assert pages[-1].count("<progress") == 2 and 'value="12" max="12"' in pages[-1] and "Validation" not in pages[-1]
    printed = "".join(message["content"]["text"] for message in messages if message["msg_type"] == "stream")
    assert "Moved the earlier run" in printed and "val_loss 1" in printed and not {"\r", "\x1b"} & set(printed)
