import ast
import asyncio
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, call

import nbformat
import pytest
from jupyter_server.services.kernels.websocket import KernelWebsocketHandler

from sparsegrad_lab import cli

ROOT = Path(__file__).parents[2]
LESSONS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.skipif(os.name == "nt", reason="making a link needs privileges on Windows")
def test_copying_again_keeps_edits_and_restores_what_is_missing(tmp_path, capsys):
    folder = tmp_path / "my course" / "été"
    cli.main(["--copy-only", str(folder)])
    assert sorted(path.name for path in folder.iterdir()) == [*LESSONS, "glossary.md"]
    edited, deleted, linked = (folder / name for name in LESSONS[:3])
    edited.write_text("my notes")
    deleted.unlink()
    linked.unlink()
    linked.symlink_to(tmp_path / "elsewhere")

    cli.main([str(folder), "--copy-only"])
    assert edited.read_text() == "my notes"
    assert deleted.read_bytes() == (ROOT / "notebooks" / deleted.name).read_bytes()
    assert not (tmp_path / "elsewhere").exists()
    assert f"Kept your {edited.name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "folders"),
    [
        ("--port 9000", []),
        ("--port 9000 work", ["work"]),
        ("--no-browser work --port=9000", ["work"]),
        ("work --ServerApp.port_retries 0 -y", ["work"]),
    ],
)
def test_an_option_s_value_is_not_taken_for_the_folder(words, folders):
    options = [word for word in words.split() if word not in folders]
    assert cli.split_folder(words.split()) == (folders, options)


@pytest.mark.parametrize("user", [0, 1000])
def test_defaults_give_way_and_only_root_is_allowed_root(user, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: user, raising=False)
    arguments = cli.jupyter_arguments(Path("work"), [])
    assert "--ServerApp.ip=localhost" in arguments
    assert ("--ServerApp.allow_root=True" in arguments) == (user == 0)
    assert "--ServerApp.ip=localhost" not in cli.jupyter_arguments(Path("work"), ["--ip=127.0.0.1"])


def test_the_server_turns_off_nagle_s_algorithm_before_it_connects_a_kernel(tmp_path, monkeypatch):
    async def connect(handler, kernel_id):
        handler.connect(kernel_id)

    monkeypatch.setattr(KernelWebsocketHandler, "open", connect)
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", lambda arguments: None)
    cli.main([str(tmp_path)])
    asyncio.run(KernelWebsocketHandler.open(handler := Mock(), kernel_id="first"))
    assert handler.mock_calls == [call.set_nodelay(True), call.connect("first")]


@pytest.mark.parametrize(
    "url",
    ["sparsegrad-lab", "", ".", "lab.whl", "https://example.org/lab", "git+https://a b", "-e x"],
)
def test_nothing_is_installed_by_name_or_from_a_web_page(url, tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--copy-only", f"--install-from={url}", str(tmp_path)])
    assert f"got {url!r}" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("options", [[], ["--homework"]])
def test_the_set_up_cell_is_all_that_a_url_adds(options, tmp_path, monkeypatch):
    url = "git+https://example.org/it's/{a}$HOME\".git@v1"
    cli.main(["--copy-only", *options, str(tmp_path / "plain")])
    cli.main(["--copy-only", *options, "--install-from", url, str(tmp_path / "hub")])
    plain, hub = (sorted((tmp_path / name).rglob("*.ipynb")) for name in ("plain", "hub"))
    assert len(plain) > 10
    for before, after in zip(plain, hub, strict=True):
        set_up, *cells = nbformat.read(after, 4).cells
        assert cells == nbformat.read(before, 4).cells
    assert url in [getattr(node, "value", None) for node in ast.walk(ast.parse(set_up.source))]

    output = Mock()
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it is installed already"))
    exec(set_up.source, {})
    for name, module in {"google.colab": Mock(), "google.colab.output": output}.items():
        monkeypatch.setitem(sys.modules, name, module)
    exec(set_up.source, {})
    output.enable_custom_widget_manager.assert_called_once_with()


def test_a_file_in_place_of_the_folder_is_explained(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match=r"DIR must be a folder.*notes"):
        cli.main(["--copy-only", str(tmp_path / "notes")])
    assert (tmp_path / "notes").read_text() == "mine"
