"""Sound, and connectionist temporal classification."""

from __future__ import annotations

from functools import partial as p

import tensorflow as tf

from function_case import op
from media import cut, in_base64, wav_file
from spec import given, ints, made, normal, positive, texts, uniform

RAW = tf.raw_ops
LOGITS, LENGTHS = normal("12,3,5", scale=2), given([12, 9, 10], "i32")
LABELS = ints("3,4", -1, 4)


def sparse(labels: tf.Tensor) -> tf.SparseTensor:
    """Negative labels are left out."""
    return tf.ragged.boolean_mask(labels, labels >= 0).to_sparse()


def ctc_loss(logits: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor, **options: bool) -> object:
    return tf.compat.v1.nn.ctc_loss(sparse(labels), logits, lengths, **options)


def with_blank_first(logits: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    own = sparse(labels)
    given = {"labels_indices": own.indices, "labels_values": own.values + 1}
    return RAW.CTCLossV2(inputs=tf.roll(logits, 1, 2), sequence_length=lengths, **given).loss


def beams(logits: tf.Tensor, lengths: tf.Tensor) -> list[object]:
    search = p(tf.compat.v1.nn.ctc_beam_search_decoder, logits, lengths)
    return [search(1), search(3, 2, merge_repeated=False), search(100, 3)]


# fmt: off
CASES = [
    op("decode_wav", lambda x: [tf.audio.decode_wav(x, *own) for own in ((-1, -1), (1, 20), (3, 70))], made("", wav_file(2, 50)), also=[[made("", wav_file(1, 9, 44100))]], rejects=[[texts("")], [texts("RIFF, but no more")], [made("", cut(wav_file(1, 50), 0.8))]]),
    op("decode_wav_empty", lambda x: tf.audio.decode_wav(tf.io.decode_base64(x)), in_base64("", wav_file(1, 0))),
    op("encode_wav", lambda x: tf.io.encode_base64(tf.audio.encode_wav(x, 8000)), given([[0, 0.25, -1], [1, 2, -0.3]]), also=[[given([[0.1]])]]),
    op("audio_spectrogram", lambda x: [RAW.AudioSpectrogram(input=x, window_size=size, stride=stride, magnitude_squared=own) for size, stride, own in ((30, 7, False), (16, 20, True))], normal("90,2"), also=[[normal("20,1")]], grad=False),
    op("mfcc", lambda x, rate: [RAW.Mfcc(spectrogram=x, sample_rate=rate), RAW.Mfcc(spectrogram=x, sample_rate=rate, upper_frequency_limit=3000, lower_frequency_limit=200, filterbank_channel_count=9, dct_coefficient_count=9)], positive("2,a,257"), given(16000, "i32"), also=[[positive("1,1,33"), given(8000, "i32")], [positive("1,0,33"), given(8000, "i32")]], rejects=[[positive("1,1,1"), given(8000, "i32")]], grad=False),
    op("mel_spectrogram", lambda x: tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(abs(tf.signal.stft(x, 32, 12)) @ tf.signal.linear_to_mel_weight_matrix(6, 17) + 1)), uniform("2,100", -1, 1)),

    op("ctc_loss", ctc_loss, LOGITS, LABELS, LENGTHS, rejects=[[LOGITS, given([[4, 1, 1, 1]] * 3, "i32"), LENGTHS], [LOGITS, ints("3,4", 0, 4), given([12, 3, 10], "i32")], [LOGITS, LABELS, given([13, 9, 9], "i32")]], tol=2e-4),
    *(op(f"ctc_loss_{name}", p(ctc_loss, **{name: value}), LOGITS, ints("3,4", 0, 3), given([12, least, 9], "i32"), tol=2e-4) for name, value, least in (("preprocess_collapse_repeated", True, 8), ("ctc_merge_repeated", False, 4), ("ignore_longer_outputs_than_inputs", True, 3))),
    op("ctc_loss_blank_first", with_blank_first, LOGITS, LABELS, LENGTHS, twin=ctc_loss, tol=2e-4),
    op("ctc_loss_dense", lambda x, labels, lengths: tf.nn.ctc_loss(labels, x, [4, 2, 3], lengths), LOGITS, ints("3,4", 1, 5), LENGTHS, tol=2e-4),
    op("ctc_greedy", lambda x, lengths: [tf.nn.ctc_greedy_decoder(x, lengths, *own) for own in ((True,), (False, 0), (True, -2))], LOGITS, LENGTHS, also=[[LOGITS, given([0, 1, 0], "i32")]], rejects=[[LOGITS, given([13, 9, 9], "i32")]], grad=False),
    op("ctc_beam_search", beams, LOGITS, LENGTHS, also=[[normal("12,3,5", scale=0.3), LENGTHS]], rejects=[[LOGITS, given([0, 9, 9], "i32")]], grad=False),
    op("edit_distance", lambda x, y: [tf.edit_distance(sparse(x), sparse(y), own) for own in (True, False)], ints("A,a,4", -3, 3), ints("A,a,3", -3, 3), pointwise=True),
]
# fmt: on
