"""Has TensorFlow read what tapeflow wrote.

`cargo test` leaves its files in the folder that TAPEFLOW_HANDOVER names. See `.ci/run`.
"""

import ctypes
import os
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import saved_model_pb2

v1 = tf.compat.v1
FILES = Path(os.environ["TAPEFLOW_HANDOVER"])
FIXTURES = Path(__file__).parent.parent / "crates/tapeflow-tests/fixtures"
MODELS = ["cnn", "transformer", "loops", "vision", "text", "lstm", "words", "photos"]
# Where TensorFlow's own rule is not the derivative, it only runs ours. True: for complex inputs.
THEIR_RULE_DIFFERS = {
    "sign": True,  # It gives 0.
    "multiply_no_nan": True,  # It does not conjugate.
    "tensor_scatter_nd_update": False,  # It gives a gradient to updates that are overwritten.
    "igamma_slope": False,  # It has none.
}


def assert_close(found, expected, tolerance=1e-4):
    found = np.asarray(tf.convert_to_tensor(found))
    if expected.dtype.kind == "S":
        np.testing.assert_array_equal(found.astype("S"), expected, strict=True)
        return
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    scale = max(np.abs(expected).max(initial=0), 0.1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=False)


def batches(name):
    return [dict(np.load(FILES / f"models/{name}/batch_{size}.npz")) for size in (1, 5)]


def test_every_dtype_is_read_and_restored():
    ours = tf.train.load_checkpoint(str(FILES / "dtypes/ckpt"))
    theirs = tf.train.load_checkpoint(str(FIXTURES / "dtypes/ckpt"))
    variables = {}
    for key, dtype in theirs.get_variable_to_dtype_map().items():
        if key.endswith("VARIABLE_VALUE"):
            assert ours.get_variable_to_dtype_map()[key] == dtype
            np.testing.assert_array_equal(ours.get_tensor(key), theirs.get_tensor(key))
            variables[key] = tf.Variable(tf.zeros(theirs.get_tensor(key).shape, dtype))
    assert len(variables) == 17
    named = {key.split("/")[0]: variable for key, variable in variables.items()}
    tf.train.Checkpoint(**named).read(str(FILES / "dtypes/ckpt")).assert_consumed()
    for key, variable in variables.items():
        np.testing.assert_array_equal(variable.numpy(), theirs.get_tensor(key))


def test_training_goes_on_from_our_checkpoint():
    w, adam = tf.Variable([0.0, 0.0]), tf_keras.optimizers.legacy.Adam(0.5)
    checkpoint = tf.train.Checkpoint(w=w, opt=adam)
    status = checkpoint.restore(tf.train.latest_checkpoint(str(FILES / "adam")))
    for _ in range(2):
        adam.apply_gradients([(2 * w, w)])
    status.assert_consumed()
    assert_close(w, np.float32([0.70158863, 1.7006257]), 1e-6)


def test_arrays_are_read_by_their_own_libraries():
    original = dict(np.load(FIXTURES / "arrays.npz"))
    assert np.load(FILES / "arrays/a.npz")["unicode"].tolist() == [b"", "é".encode()]
    del original["unicode"]
    for ours in (
        np.load(FILES / "arrays/a.npz"),
        safetensors.numpy.load_file(FILES / "arrays/a.safetensors"),
    ):
        for key, expected in original.items():
            np.testing.assert_array_equal(ours[key], expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_object_loader_gives_our_values_and_gradients(name):
    model = tf.saved_model.load(str(FILES / f"models/{name}/model"))

    def part(path):
        found = model
        for step in path.split("/"):
            found = found[int(step)] if isinstance(found, list) else getattr(found, step)
        return found

    for expected in batches(name):
        x = tf.constant(expected.pop("x"))
        with tf.GradientTape() as tape:
            tape.watch([x] if x.dtype.is_floating else [])
            y = model.signatures["serving_default"](x=x)["y"]
            loss = y**2
        assert_close(y, expected.pop("y"))
        sources = {k: x if k == "input/x" else part(k.removeprefix("variable/")) for k in expected}
        for key, slope in tape.gradient(loss, sources).items():
            assert_close(slope, expected[key])


@pytest.mark.parametrize("name", MODELS)
def test_the_session_loader_gives_our_values_and_gradients(name, tmp_path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        meta = v1.saved_model.load(session, ["serve"], str(FILES / f"models/{name}/model"))
        signature = meta.signature_def["serving_default"]
        x = graph.get_tensor_by_name(signature.inputs["x"].name)
        y = graph.get_tensor_by_name(signature.outputs["y"].name)
        saver = v1.train.Saver(saver_def=meta.saver_def)
        saved = saver.save(session, str(tmp_path / "again"), write_meta_graph=False)
        sources = {f"variable/{w.op.name}": w for w in v1.trainable_variables()}
        sources |= {"input/x": x} if x.dtype.is_floating else {}
        slopes = map(tf.convert_to_tensor, tf.gradients(y**2, list(sources.values())))
        fetches = dict(zip(sources, slopes, strict=True)) | {"x": x, "y": y}
    # Taking the gradient has rewritten the loops, which a session that has run does not notice.
    with v1.Session(graph=graph) as session:
        saver.restore(session, saved)
        answers = [(session.run(fetches, {x: own["x"]}), own) for own in batches(name)]
    for found, expected in answers:
        assert found.keys() == expected.keys()
        for key in expected:
            assert_close(found[key], expected[key])


@pytest.mark.parametrize("name", MODELS)
def test_the_c_loader_gives_our_values(name):
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library = ctypes.CDLL(str(Path(tf.__file__).parent / "libtensorflow_cc.so.2"))

    def c(function, *arguments, gives=pointer):
        getattr(library, function).restype = gives
        result = getattr(library, function)(*arguments)
        return pointer(result) if gives is pointer else result

    class Output(ctypes.Structure):
        _fields_ = [("op", pointer), ("index", ctypes.c_int)]

    status, graph = c("TF_NewStatus"), c("TF_NewGraph")
    path, tags = bytes(FILES / f"models/{name}/model"), (ctypes.c_char_p * 1)(b"serve")
    options = c("TF_NewSessionOptions")
    session = c("TF_LoadSessionFromSavedModel", options, None, path, tags, 1, graph, None, status)
    assert c("TF_Message", status, gives=ctypes.c_char_p) == b""
    feed, fetch = (
        ctypes.byref(Output(c("TF_GraphOperationByName", graph, node), 0))
        for node in (b"serving_default_x", b"serving_default/y")
    )
    for expected in batches(name):
        x, y, result = expected["x"], np.empty_like(expected["y"]), pointer()
        dtype, dims = tf.as_dtype(x.dtype).as_datatype_enum, (ctypes.c_int64 * x.ndim)(*x.shape)
        is_text, string_size = x.dtype.kind == "S", 24
        total = x.size * string_size if is_text else x.nbytes
        given = c("TF_AllocateTensor", dtype, dims, x.ndim, size(total))
        start = c("TF_TensorData", given)
        if is_text:
            for place, text in enumerate(map(bytes, x.flat)):
                string = pointer(start.value + place * string_size)
                c("TF_StringInit", string)
                c("TF_StringCopy", string, text, size(len(text)))
        else:
            ctypes.memmove(start, x.ctypes.data, x.nbytes)
        ends = feed, ctypes.byref(given), 1, fetch, ctypes.byref(result), 1
        c("TF_SessionRun", session, None, *ends, None, 0, None, status)
        assert c("TF_Message", status, gives=ctypes.c_char_p) == b""
        assert c("TF_TensorByteSize", result, gives=size) == y.nbytes
        ctypes.memmove(y.ctypes.data, c("TF_TensorData", result), y.nbytes)
        assert_close(y, expected["y"])


@pytest.mark.parametrize("number", sorted(map(int, os.listdir(FILES / "primitives"))))
def test_every_primitive_gives_our_values_and_derivatives(number):
    folder = FILES / f"primitives/{number}"
    print(source := (folder / "source.txt").read_text())
    model, expected = tf.saved_model.load(str(folder / "model")), np.load(folder / "answers.npz")
    inputs = {key: tf.constant(expected[key]) for key in expected.files if key.startswith("x")}
    found = model.signatures["derivatives"](**inputs)
    assert found.keys() | inputs.keys() == set(expected.files)
    for key, value in found.items():
        assert_close(value, expected[key], 1e-8)

    is_complex = inputs["x0"].dtype.is_complex
    if any(part in source and is_complex == only for part, only in THEIR_RULE_DIFFERS.items()):
        return
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = model.signatures["value"](**inputs)["y"]
        target = tf.sin(tf.math.real(y) * 0.1 + (tf.math.imag(y) * 0.1) ** 2)
    assert_close(y, expected["y"], 1e-8)
    for key, slope in tape.gradient(target, inputs, unconnected_gradients="zero").items():
        assert_close(slope, expected[f"order_1_{key[1:]}"], 1e-8)


def test_recorded_devices_are_where_tensorflow_keeps_them():
    model = saved_model_pb2.SavedModel.FromString((FILES / "devices/saved_model.pb").read_bytes())
    (meta,) = model.meta_graphs
    devices = [n.variable.device for n in meta.object_graph_def.nodes if n.HasField("variable")]
    devices += [n.device for n in meta.graph_def.node if n.op == "VarHandleOp"]
    assert devices == ["/job:localhost/replica:0/task:0/device:GPU:9"] * 2
    loaded = tf.saved_model.load(str(FILES / "devices"))
    assert_close(loaded.signatures["serving_default"]()["y"], np.float32([2, 4]))


def test_exported_training_steps_have_their_effects():
    model = tf.saved_model.load(str(FILES / "steps/model"))
    expected = np.load(FILES / "steps/steps.npz")
    for step in ("first", "second"):
        assert_close(model.signatures["step"](x=expected["x"])["y"], expected[step])


def test_an_exported_graph_trains_from_its_sessions_checkpoint():
    definition = v1.GraphDef.FromString((FILES / "graph/graph.pb").read_bytes())
    saved = tf.train.load_checkpoint(str(FILES / "graph/ckpt"))
    expected = np.load(FILES / "graph/after_two_steps.npz")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.import_graph_def(definition, name="")
        session.run("init")
        for name in saved.get_variable_to_shape_map():
            handle = graph.get_tensor_by_name(f"{name}:0")
            session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=saved.get_tensor(name)))
        for _ in range(2):
            session.run("trained:0", {"x:0": expected["x"]})
        y = session.run("y:0", {"x:0": expected["x"]})
    assert_close(y, expected["y"])
