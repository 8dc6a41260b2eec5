"""Each stuck command would run for ever, so ending at all is the proof; nothing is timed."""

import signal
import subprocess
import sys

import pytest

# `simspt machines`, made to do something else in the middle of writing a file.
PROGRAM = """
import ctypes, pathlib, signal, sys, threading
from simspt.cli import app
from simspt.cli.options import COMMANDS
from simspt.support.files import replacing

def in_python():
    threading.Event().wait()

def in_native_code():
    lock, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
    library.pthread_mutex_lock(lock)
    threading.Timer(0.2, print, ["ready"]).start()
    library.pthread_mutex_lock(lock)

def command():
    with replacing("out") as scratch:
        scratch.write_text("half")
        {body}

COMMANDS["machines"], sys.argv[1:] = command, ["machines"]
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
app.main()
"""
READY = "print('ready');"


def signalled(folder, body, number):
    (folder / "out").write_text("old")
    command = [sys.executable, "-u", "-c", PROGRAM.format(body=body)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(number)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert "Traceback" not in errors
    return process.returncode, {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("body", "number"),
    [
        (f"{READY} in_python()", signal.SIGINT),
        (f"{READY} in_python()", signal.SIGTERM),
        (f"{READY} in_python()", signal.SIGHUP),
        ("in_native_code()", signal.SIGINT),
        ("in_native_code()", signal.SIGTERM),
        ("threading.Thread(target=in_native_code).start(); in_python()", signal.SIGINT),
    ],
)
def test_a_signal_ends_the_command_and_keeps_the_old_file(tmp_path, body, number):
    assert signalled(tmp_path, body, number) == (128 + number, {"out": "old"})


def test_a_launched_program_may_take_its_time_to_stop(tmp_path):
    script = "trap 'sleep 1.5; exit' TERM; echo ready; while sleep 0.1; do :; done"
    body = f"from simspt.capture.launching import launch; launch(['sh', '-c', {script!r}], [])"
    assert signalled(tmp_path, body, signal.SIGTERM) == (0, {"out": "half"})
