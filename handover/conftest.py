"""What the tests of the command share. TAPEFLOW_BIN is the command; see `.ci/run`."""

import os
import subprocess

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import keras
import pytest
import tf_keras


@pytest.fixture
def tapeflow(tmp_path, monkeypatch):
    """Runs a line of the command in an empty folder, which is also the test's own."""
    program = os.path.abspath(os.environ["TAPEFLOW_BIN"])
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        done = subprocess.run([program, *line.split()], capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture(params=[keras, tf_keras], ids=["keras_3", "keras_2"])
def k(request):
    """Each version of Keras."""
    request.param.utils.set_random_seed(0)
    return request.param
