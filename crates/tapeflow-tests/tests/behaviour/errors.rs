//! Bad input gives an error that names the cause, and never a panic.

use tapeflow::nn::{self, Mask, Padding};
use tapeflow::{GatherOptions, PadMode, math, random};

use crate::prelude::*;

#[test]
fn errors_name_their_cause() {
    use ErrorKind::{InvalidArgument, OutOfRange, Shape, TooLarge};
    let (x, images) = (c([[1, 2, 3], [4, 5, 6]]), tf::ones([1, 4, 4, 2], DType::F32));
    for (failed, kind, part) in [
        (&x + [1, 2], Shape, "[2, 3] and [2] do not broadcast"),
        (tf::exp(1), ErrorKind::DType, "Exp: this op does not take i32"),
        (tf::reshape(&x, [4, -1]), Shape, "6 elements do not make shape [4, -1]"),
        (tf::reshape(&x, [-1, -1]), Shape, "-1 is not a size"),
        (tf::transpose(&x, [0, 0]), Shape, "not an order"),
        (tf::squeeze(&x, 0), Shape, "size 2, not 1"),
        (tf::reduce_sum(&x, 2), Shape, "no axis 2 among 2"),
        (tf::reduce_sum(&x, [1, -1]), Shape, "named twice"),
        (tf::broadcast_to(&x, [1, 3]), Shape, "does not broadcast to"),
        (tf::concat([x.clone(), c([1])], 1), Shape, "differ off axis 1"),
        (tf::concat(Vec::<Tensor>::new(), 0), InvalidArgument, "1 or more inputs"),
        (x.slice(s![..;0]), InvalidArgument, "step"),
        (x.slice(s![0, 0, 0]), Shape, "names 3 axes"),
        (tf::gather_nd(&x, [[0, 3]]), OutOfRange, "[0, 3] is outside shape [2, 3]"),
        (tf::pad_with(&x, [[2, 0], [0, 0]], PadMode::Reflect), Shape, "only 1 cells"),
        (tf::tile(&x, tf::exp(1)), ErrorKind::DType, "Exp"),
        (tf::scatter_nd([[0, 0]], [1], tf::exp(1)), ErrorKind::DType, "Exp"),
        (
            tf::zeros([tf::Dim::from(tf::constant([1, 2])) + tf::constant([1; 3])], x.dtype()),
            Shape,
            "Add",
        ),
        (tf::range(0, 5, -1), InvalidArgument, "do not lead"),
        (
            nn::sparse_softmax_cross_entropy_with_logits([0, 3], &x),
            OutOfRange,
            "index 3 is not in 0..3",
        ),
        (
            nn::sigmoid_cross_entropy_with_logits([[0], [1]], &x),
            Shape,
            "the labels should be f32[2, 3]",
        ),
        (
            nn::conv2d(&images, tf::ones([1, 1, 3, 1], x.dtype()), [1, 1], Padding::Same),
            Shape,
            "2 channels",
        ),
        (nn::max_pool2d(&images, [2, 2], [0, 1], Padding::Same), InvalidArgument, "stride of 0"),
        (nn::avg_pool2d(&images, [9, 9], [1, 1], Padding::Valid), Shape, "does not fit"),
        (
            nn::max_pool2d(&images, [1, 1], [1, 1], Padding::Explicit([[1, 0]; 2])),
            InvalidArgument,
            "only padding",
        ),
        (nn::dropout(&x, 1.0), InvalidArgument, "rate"),
        (tf::zeros([1usize << 40, 1 << 40, 0], x.dtype()), TooLarge, "past the limit"),
        (tf::zeros([1usize << 46], x.dtype()), TooLarge, "no memory"),
        (tf::zeros(vec![1; 65], x.dtype()), TooLarge, "at most 64 axes"),
    ] {
        assert_fails(failed.check(), kind, part);
        assert_fails(failed.check(), kind, file!());
    }
}

#[test]
fn an_error_inside_a_composed_op_names_both() {
    let (failed, line) = (nn::elu(1), line!());
    assert_fails(failed.check(), ErrorKind::DType, "Expm1: this op does not take i32");
    assert_fails(failed.check(), ErrorKind::DType, &format!("in Elu at {}:{line}", file!()));
}

#[test]
fn a_failed_split_still_gives_its_parts_with_their_dtype() {
    let parts = tf::split([1i8, 2, 3, 4], 3, 0);
    assert_eq!(parts.len(), 3);
    assert!(parts.iter().all(|part| part.dtype() == DType::I8 && part.check().is_err()));
}

/// Tensors of awkward shapes in every class of dtype, and a failed one.
fn awkward() -> Vec<Tensor> {
    let shapes: [&[usize]; 9] =
        [&[], &[0], &[2], &[2, 0], &[0, 2], &[2, 2], &[1, 2, 2, 1], &[0, 2, 2, 1], &[1, 0, 2, 0]];
    let dtypes = [DType::F32, DType::F16, DType::I32, DType::Complex64, DType::Bool, DType::String];
    let tensors = shapes.iter().flat_map(|&shape| dtypes.map(|dtype| tf::zeros(shape, dtype)));
    tensors
        .chain([tf::constant([1i8, -128]), tf::constant(u64::MAX), tf::reshape(c(1), [7, 7])])
        .collect()
}

#[test]
fn no_input_makes_an_op_or_its_gradient_panic() {
    let ops: &[fn(&Tensor, &Tensor) -> Tensor] = &[
        |a, b| tf::pow(a, b) % b,
        |a, b| tf::maximum(a, b) / b,
        |a, b| tf::select(a, b, b),
        |a, b| tf::matmul(a, b),
        |a, b| tf::concat([a, b], -1),
        |a, b| tf::stack([a, b], 1),
        |a, b| tf::add_n([a, b]),
        |a, b| tf::reshape(a, b),
        |a, b| tf::broadcast_to(a, b.dynamic_shape()),
        |a, b| tf::tile(a, b),
        |a, b| tf::split_sizes(a, b, 0).remove(0),
        |a, b| a.clone().with_slice(s![..., ..;-1], b),
        |a, b| tf::gather(a, b, 0),
        |a, b| tf::gather_with(a, b, GatherOptions::default().batch_dims(1)),
        |a, b| tf::gather_nd(a, b),
        |a, b| tf::scatter_nd(b, a, [2, 2]),
        |a, b| tf::tensor_scatter_nd_update(a, b, a),
        |a, b| tf::one_hot(a, b.clone()),
        |a, b| tf::range(a, b, b),
        |a, b| tf::linspace(a, b, 0),
        |a, b| tf::pad_with(a, [[1, usize::MAX]], PadMode::constant(b)),
        |a, b| nn::conv2d(a, b, [2, 1], Padding::Same),
        |a, b| nn::layer_norm(a, b, b, 0.1),
        |a, b| nn::attention(a, b, b, Mask::Causal),
        |a, b| nn::attention(a, a, a, Mask::Keep(b.clone())),
        |a, b| nn::sparse_softmax_cross_entropy_with_logits(b, a),
        |a, b| nn::softmax_cross_entropy_with_logits(b, a),
        |a, b| nn::stateless_dropout(a, 0.5, b),
        |a, b| random::uniform(a.dynamic_shape(), a, b, b.dtype()),
        |a, _| nn::max_pool2d(a, [2, 2], [3, 1], Padding::Same),
        |a, _| nn::avg_pool2d(a, [3, 1], [1, 1], Padding::Valid),
        |a, _| nn::log_softmax(a, 0),
        |a, _| tf::pad_with(a, [[0, 1]], PadMode::Symmetric),
        |a, _| tf::reduce_prod(a, ..) * tf::reduce_mean(a, 0),
        |a, _| tf::reduce_logsumexp(a, -1) + math::reduce_std(a, -1) + tf::norm(a, -1),
        |a, _| tf::argmax(a, -1),
        |a, _| tf::linalg::matrix_transpose(tf::squeeze(a, ..)),
    ];
    let (tensors, mut differentiated) = (awkward(), 0);
    for op in ops {
        for (a, b) in tensors.iter().flat_map(|a| tensors.iter().map(move |b| (a, b))) {
            let tape = watching([a, b]);
            let y = op(a, b);
            if y.check().is_ok() && a.check().and(b.check()).is_ok() {
                // What ran forwards must print, and run backwards twice.
                assert!(!y.to_string().contains("error"));
                let slopes = tape.gradient(&y, tf::or_zeros([a, b])).unwrap();
                drop(tape.gradient(&slopes, tf::or_zeros([a, b])).unwrap());
                differentiated += 1;
            }
        }
    }
    assert!(differentiated > 3000, "{differentiated}");
}

#[test]
fn an_io_error_is_passed_on_with_its_kind_and_cause() {
    use std::error::Error as _;
    use std::io;

    let pass_on = |kind| -> tf::Result<()> { Err(io::Error::new(kind, "no labels"))? };
    for (cause, kind) in [
        (io::ErrorKind::NotFound, ErrorKind::NotFound),
        (io::ErrorKind::PermissionDenied, ErrorKind::Io),
        (io::ErrorKind::UnexpectedEof, ErrorKind::Damaged),
    ] {
        let error = pass_on(cause).unwrap_err();
        assert_eq!((error.kind(), error.to_string().as_str()), (kind, "no labels"));
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(cause));
    }
}
