"""cuDNN's recurrent ops, which TensorFlow runs only on a GPU. Each case's answers come from a twin.

For the first cases, the op is what Keras writes for a GPU, and the twin is Keras's own layer.
"""

from __future__ import annotations

from functools import partial as p

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from cases.sparse import with_gradient
from function_case import op
from spec import Case, given, normal

RAW, UNITS = tf.raw_ops, 4
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def of_keras(mode: str, is_masked: bool, backwards: bool) -> Case:
    layer = keras.layers.LSTM if mode == "lstm" else keras.layers.GRU
    options = {"go_backwards": backwards, "return_sequences": True}

    own = layer(UNITS, return_state=True, zero_output_for_mask=True, use_cudnn=False, **options)  # fmt: skip
    own.build((3, 5, 6))

    def mask(lengths: tf.Tensor) -> tf.Tensor | None:
        return tf.sequence_mask(lengths, 5) if is_masked else None

    def on_gpu(x: tf.Tensor, state: tf.Tensor, lengths: tf.Tensor, *weights: tf.Tensor) -> object:
        states = [state, -state] if mode == "lstm" else [state]
        run = getattr(rnn, f"_cudnn_{mode}")
        return run(x, *states, *weights, mask(lengths), time_major=False, **options)[1:]

    def on_cpu(x: tf.Tensor, state: tf.Tensor, lengths: tf.Tensor, *weights: tf.Tensor) -> object:
        states = [state, -state] if mode == "lstm" else [state]
        seeds = [tf.zeros(seed.shape, seed.dtype) for seed in own.non_trainable_variables]
        return own.stateless_call(weights, seeds, x, initial_state=states, mask=mask(lengths))[0]

    width = GATES[mode] * UNITS
    weights = [f"6,{width}", f"{UNITS},{width}", f"{width}" if mode == "lstm" else f"2,{width}"]
    inputs = normal("3,5,6"), normal(f"3,{UNITS}"), given([5, 2, 4], "i32")
    name = f"cudnn_keras_{mode}{'_masked' * is_masked}{'_backwards' * backwards}"
    return op(name, on_gpu, *inputs, variables=[normal(shape, scale=0.5) for shape in weights], twin=on_cpu)  # fmt: skip


def shapes(gates: int) -> list[list[int]]:
    """Of two layers in both directions, on inputs of size 3, in cuDNN's order."""
    sizes = [own for size in (3, 3, 2 * UNITS, 2 * UNITS) for own in (size, UNITS)]
    return [[UNITS, size] for size in sizes for _ in range(gates)] + [[UNITS]] * (8 * gates)


def in_parts(weights: tf.Tensor, mode: str) -> list[tf.Tensor]:
    own = shapes(GATES[mode])
    parts = tf.split(weights, [tf.TensorShape(shape).num_elements() for shape in own])
    return [tf.reshape(part, shape) for part, shape in zip(parts, own, strict=True)]


def stacked(x: tf.Tensor, state: tf.Tensor, weights: tf.Tensor, mode: str) -> tf.Tensor:
    """Two plain recurrent layers in both directions, step by step."""
    parts, outputs = in_parts(weights, mode), []
    activation = tf.tanh if mode == "rnn_tanh" else tf.nn.relu
    for turn in range(4):
        matrices, biases, own = parts[2 * turn :], parts[8 + 2 * turn :], [state[turn]]
        for row in tf.unstack(x)[:: -1 if turn % 2 else 1]:
            terms = [tf.matmul(z, matrices[i], transpose_b=True) for i, z in enumerate((row, own[-1]))]  # fmt: skip
            own.append(activation(terms[0] + terms[1] + biases[0] + biases[1]))
        outputs.append(tf.stack(own[1:][:: -1 if turn % 2 else 1]))
        x = tf.concat(outputs[-2:], 2) if turn % 2 else x
    return x


def by_cudnn(x: tf.Tensor, state: tf.Tensor, weights: tf.Tensor, mode: str, version: str) -> object:
    given = {"input": x, "input_h": state, "input_c": 0.0, "params": weights}
    lengths = {"sequence_lengths": [5, 5]} if version == "V3" else {}
    run = getattr(RAW, f"CudnnRNN{version}")
    return run(**given, **lengths, rnn_mode=mode, direction="bidirectional").output


def converted(weights: tf.Tensor) -> list[object]:
    sizes = {"num_layers": 2, "num_units": UNITS, "input_size": 3}
    common = sizes | {"rnn_mode": "rnn_tanh", "direction": "bidirectional"}
    old = RAW.CudnnRNNParamsToCanonical(**common, params=weights, num_params=8)
    new = RAW.CudnnRNNParamsToCanonicalV2(**common, params=weights, num_params_weights=8, num_params_biases=8)  # fmt: skip
    back = [own(**common, **new._asdict()) for own in (RAW.CudnnRNNCanonicalToParams, RAW.CudnnRNNCanonicalToParamsV2)]  # fmt: skip
    return [old, new, back, RAW.CudnnRNNParamsSize(**common, T=tf.float32, S=tf.int32)]


PLAIN = normal("5,2,3"), normal(f"4,2,{UNITS}"), normal("184", scale=0.4)
VERSIONS = [("rnn_tanh", ""), ("rnn_relu", "V2"), ("rnn_tanh", "V3")]

# fmt: off
CASES = [
    *(of_keras(mode, is_masked, backwards) for mode in ("lstm", "gru") for is_masked in (False, True) for backwards in (False, True)),
    *(op(f"cudnn_stacked_{mode}{version}", p(by_cudnn, mode=mode, version=version), *PLAIN, twin=p(stacked, mode=mode)) for mode, version in VERSIONS),
    *(op(f"cudnn_gradient_{mode}{version}", with_gradient(p(by_cudnn, mode=mode, version=version)), *PLAIN, twin=with_gradient(p(stacked, mode=mode)), grad=False) for mode, version in VERSIONS),
    op("cudnn_weights", converted, PLAIN[2], twin=lambda x: [in_parts(x, "rnn_tanh"), in_parts(x, "rnn_tanh"), x, x, tf.constant([184])], grad=False),
]
# fmt: on
