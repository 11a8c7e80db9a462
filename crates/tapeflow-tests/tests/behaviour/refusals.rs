//! Inputs and options that would give a senseless result are errors, whatever a trace knows of the
//! sizes.

use tapeflow::ErrorKind::{InvalidArgument, Shape};
use tapeflow::image::{ResizeMethod, resize};
use tapeflow::initializers::Initializer;
use tapeflow::layers::*;
use tapeflow::losses::{self, Scores};
use tapeflow::nn::{self, BatchNormOptions, Mask, Padding};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Graph, Session, TensorSpec, linalg, math, random, signal};

use crate::prelude::*;

/// Checks that `f` takes inputs of the `good` shapes and refuses each set of `bad` ones: eagerly,
/// traced for any sizes, and in a session.
#[track_caller]
fn assert_refuses<const N: usize>(
    good: [&[usize]; N],
    bad: &[[&[usize]; N]],
    f: impl Fn(&[Tensor]) -> Tensor + Send + Sync,
) {
    let specs = good.map(|dims| TensorSpec::new(DType::F32, vec![-1; dims.len()]));
    let traced = tf::function(|x: Vec<Tensor>| Ok(f(&x))).input_signature(specs);
    let graph = Graph::new();
    let built = graph.build(|| {
        let inputs = good.map(|dims| tf::placeholder("x", DType::F32, vec![-1; dims.len()]));
        Ok((f(&inputs), inputs))
    });
    let (y, placeholders) = built.unwrap();
    for (index, shapes) in [good].iter().chain(bad).enumerate() {
        let inputs = shapes.map(|dims| tf::fill(dims, 0.5f32));
        let feeds: Vec<_> = placeholders.iter().zip(&inputs).collect();
        for (way, result) in [
            ("eager", f(&inputs).check()),
            ("traced", traced.call(inputs.to_vec()).map(drop)),
            ("session", Session::new(&graph).run(&y, &feeds).map(drop)),
        ] {
            assert_eq!(result.is_ok(), index == 0, "{way}, of {shapes:?}: {result:?}");
        }
    }
}

fn flags(x: &Tensor) -> Tensor {
    tf::greater(x, 0)
}

fn ids(x: &Tensor) -> Tensor {
    tf::cast(x, DType::I32)
}

#[test]
fn a_convolution_layer_refuses_a_multiple_of_its_channels() -> Result<()> {
    let conv = Conv1D::new(2, 4, [3])?;
    assert_refuses([&[1, 3, 2]], &[[&[1, 3, 4]], [&[1, 3, 1]]], |x| conv.call(&x[0]));
    assert_fails(conv.call(tf::ones([1, 3, 4], DType::F32)).check(), Shape, "f32[1, 3, 2]");

    let (grey, colour): ([&[usize]; 1], [&[usize]; 1]) = ([&[1, 3, 3, 1]], [&[1, 3, 3, 3]]);
    let (conv, depthwise) = (Conv2D::new(1, 6, [3, 3])?, DepthwiseConv2D::new(1, 3, [3, 3])?);
    let transposed = Conv2DTranspose::new(1, 6, [3, 3])?;
    assert_refuses(grey, &[colour], |x| conv.call(&x[0]));
    assert_refuses(grey, &[colour], |x| depthwise.call(&x[0]));
    assert_refuses(grey, &[colour], |x| transposed.call(&x[0]));
    Ok(())
}

#[test]
fn a_normalising_layer_refuses_to_broadcast_its_features() -> Result<()> {
    for (own, other) in [(3, 1), (1, 3)] {
        let (layer, batch) = (LayerNorm::new(own)?, BatchNorm::new(own)?);
        assert_refuses([&[2, own]], &[[&[2, other]]], |x| layer.call(&x[0]));
        assert_refuses([&[2, own]], &[[&[2, other]]], |x| batch.call(&x[0], false));
    }
    Ok(())
}

#[test]
fn an_empty_batch_in_a_traced_batch_norm_leaves_the_running_statistics_alone() -> Result<()> {
    let norm = BatchNorm::new(2)?;
    let step = tf::function(|x: Tensor| Ok(norm.call(x, true)))
        .input_signature([TensorSpec::new(DType::F32, [-1, -1, -1])]);
    for (shape, part) in [([0, 3, 2], "empty batch"), ([3, 0, 2], "empty batch"), ([3, 3, 1], "2]")]
    {
        assert_fails(step.call(tf::zeros(shape, DType::F32)), Shape, part);
        assert_is(norm.moving_mean(), [0, 0]);
        assert_is(norm.moving_variance(), [1, 1]);
    }
    Ok(())
}

#[test]
fn a_recurrent_layer_refuses_a_state_or_a_mask_of_another_shape() -> Result<()> {
    let gru = GRU::new(1, 2)?;
    let run = |x: &Tensor, options| gru.run(x, options).map(|all| all.sequences);
    let failed = |result: Result<Tensor>| result.unwrap_or_else(|_| tf::exp(1));
    assert_refuses([&[3, 4, 1], &[3, 2]], &[[&[3, 4, 1], &[1, 2]], [&[1, 4, 1], &[3, 2]]], |x| {
        failed(run(&x[0], RecurrentOptions::default().initial_state(vec![x[1].clone()])))
    });
    assert_refuses([&[3, 4, 1], &[3, 4]], &[[&[3, 4, 1], &[1, 4]], [&[3, 4, 1], &[3, 1]]], |x| {
        failed(run(&x[0], RecurrentOptions::default().mask(flags(&x[1]))))
    });
    Ok(())
}

#[test]
fn attention_refuses_to_stretch_its_inputs() -> Result<()> {
    let layer = MultiHeadAttention::new(3, 2, 2)?;
    let bad: [[&[usize]; 2]; 2] = [[&[2, 4, 1], &[2, 5, 3]], [&[2, 4, 3], &[2, 5, 1]]];
    assert_refuses([&[2, 4, 3], &[2, 5, 3]], &bad, |x| layer.call(&x[0], &x[1], Mask::None));
    assert_refuses(
        [&[4, 3], &[5, 3], &[5, 2], &[4, 5]],
        &[[&[1, 3], &[5, 3], &[5, 2], &[4, 5]], [&[4, 3], &[5, 3], &[1, 2], &[4, 5]]],
        |x| nn::attention(&x[0], &x[1], &x[2], Mask::Keep(flags(&x[3]))),
    );
    Ok(())
}

#[test]
fn a_loss_refuses_labels_that_would_broadcast_and_rows_that_are_empty() {
    let all: [fn(Tensor, Tensor) -> Tensor; 12] = [
        losses::mean_squared_error,
        losses::mean_absolute_error,
        losses::log_cosh,
        losses::hinge,
        losses::cosine_similarity,
        losses::kl_divergence,
        |y, p| losses::huber(y, p, 1.0),
        |y, p| losses::binary_crossentropy(y, p, Scores::Probabilities),
        |y, p| losses::categorical_crossentropy(y, p, Scores::Logits),
        nn::softmax_cross_entropy_with_logits,
        nn::sigmoid_cross_entropy_with_logits,
        |y, p| nn::weighted_cross_entropy_with_logits(y, p, 2),
    ];
    let bad: [[&[usize]; 2]; 5] = [
        [&[1, 2], &[2, 1]],
        [&[1, 1], &[3, 1]],
        [&[1, 2], &[3, 2]],
        [&[3, 2], &[1, 2]],
        [&[3, 0], &[3, 0]],
    ];
    for (index, loss) in all.into_iter().enumerate() {
        // As TensorFlow's do, the ops of `nn` take empty rows.
        let bad = if index < 9 { &bad[..] } else { &bad[..4] };
        assert_refuses([&[3, 2], &[3, 2]], bad, |x| loss(x[0].clone(), x[1].clone()));
    }
}

#[test]
fn categorical_crossentropy_refuses_a_single_output() {
    for scores in [Scores::Logits, Scores::Probabilities] {
        assert_refuses([&[3, 2]], &[[&[3, 1]]], |x| {
            losses::categorical_crossentropy(&x[0], &x[0], scores)
        });
        assert_refuses([&[3], &[3, 2]], &[[&[3], &[3, 1]], [&[1], &[3, 2]]], |x| {
            losses::sparse_categorical_crossentropy(ids(&x[0]), &x[1], scores)
        });
    }
}

#[test]
fn a_loss_refuses_logits_given_as_probabilities() {
    const LABELS: [[f32; 3]; 1] = [[1.0, 0.0, 0.0]];
    let all: [fn(Tensor) -> Tensor; 4] = [
        |p| losses::categorical_crossentropy(LABELS, p, Scores::Probabilities),
        |p| losses::sparse_categorical_crossentropy([0], p, Scores::Probabilities),
        |p| losses::binary_crossentropy(LABELS, p, Scores::Probabilities),
        |p| losses::kl_divergence(LABELS, p),
    ];
    for loss in all {
        let traced = tf::function(|p: Tensor| Ok(loss(p)));
        for (logits, part) in [([[-5.0, 1.0, 0.5]], "one is -5"), ([[0.0, 0.5, 2.0]], "one is 2")] {
            assert_fails(loss(c(logits)).check(), InvalidArgument, part);
            assert_fails(traced.call(c(logits)), InvalidArgument, part);
        }
        assert!(traced.call(c([[1.000_000_1, 0.0, 0.0]])).is_ok());
    }
}

#[test]
fn a_cross_entropy_refuses_labels_that_are_no_probabilities() {
    let logits = c([[0.5, 2.0]]);
    for failed in [
        losses::binary_crossentropy([[-1, 1]], &logits, Scores::Logits),
        losses::categorical_crossentropy([[0, 255]], &logits, Scores::Logits),
    ] {
        assert_fails(failed.check(), InvalidArgument, "the labels must be between 0 and 1");
    }
}

#[test]
fn an_exported_loss_keeps_its_checks() -> Result<()> {
    let (folder, any) = (tapeflow_tests::scratch(), TensorSpec::new(DType::F32, [-1, -1]));
    Exporter::new(&())
        .signature("loss", [("y", any.clone()), ("p", any)], |x| {
            Ok([("loss", losses::binary_crossentropy(&x["y"], &x["p"], Scores::Probabilities))])
        })?
        .save(folder.path().join("model"))?;
    let model = SavedModel::load(folder.path().join("model"))?;
    let loss =
        |p: Tensor| model.signature("loss")?.call([("y", c([[1, 0]])), ("p", p)])?.remove("loss");
    assert_is(loss(c([[0.5, 0.5]]))?, [2f32.ln()]);
    assert!(loss(c([[0.5], [0.5]])).is_err() && loss(c([[0.5, 3.0]])).is_err());
    Ok(())
}

#[test]
fn ops_refuse_operands_that_only_broadcast_or_reshape_to_fit() {
    let stretched: [[&[usize]; 2]; 1] = [[&[2, 1], &[3]]];
    let per_channel: [[&[usize]; 2]; 2] = [stretched[0], [&[2, 3], &[1]]];
    let good: [&[usize]; 2] = [&[2, 3], &[3]];
    assert_refuses(good, &stretched, |x| nn::layer_norm(&x[0], &x[1], 0, 1e-3));
    assert_refuses(good, &stretched, |x| nn::batch_normalization(&x[0], &x[1], 1, 0, 1, 1e-3));
    assert_refuses(good, &stretched, |x| tf::clip_by_norm(&x[0], &x[1], 0));
    assert_refuses(good, &stretched, |x| {
        random::normal(x[0].dynamic_shape(), &x[1], 1, DType::F32)
    });
    assert_refuses(good, &per_channel, |x| nn::bias_add(&x[0], &x[1]));
    assert_refuses(good, &[per_channel[0], per_channel[1], [&[0, 3], &[3]]], |x| {
        let [y, ..] =
            nn::fused_batch_norm(&x[0], &x[1], &x[1], &x[1], &x[1], BatchNormOptions::default());
        y
    });
    assert_refuses([&[3, 3], &[3]], &[[&[3, 3], &[1]], [&[3, 3], &[4]]], |x| {
        linalg::set_diag(&x[0], &x[1])
    });

    let (same, turned): ([&[usize]; 2], [&[usize]; 2]) = ([&[2, 3], &[2, 3]], [&[2, 3], &[3, 2]]);
    assert_refuses(same, &[turned], |x| tf::boolean_mask(&x[0], flags(&x[1]), 0));
    assert_refuses(same, &[turned], |x| tf::dynamic_stitch([ids(&x[1])], [&x[0]]));
    assert_refuses(same, &[turned], |x| tf::dynamic_partition(&x[0], ids(&x[1]), 1).remove(0));
    assert_refuses(same, &[turned], |x| math::unsorted_segment_mean(&x[0], ids(&x[1]), 1));
    assert_refuses(same, &[turned], |x| tf::tensordot(&x[0], &x[1], [&[0, 1], &[0, 1]]));
    assert_refuses([&[2, 3], &[2]], &[[&[2, 3], &[1]], [&[1, 3], &[2]]], |x| {
        math::in_top_k(ids(&x[1]), &x[0], 1)
    });
}

#[test]
fn sizes_that_are_computed_are_checked_as_constant_ones_are() {
    let (good, empty): ([&[usize]; 1], [&[usize]; 1]) = ([&[2]], [&[0]]);
    let images = tf::ones([1, 2, 2, 1], DType::F32);
    assert_refuses(good, &[empty], |x| {
        resize(&images, [x[0].dim(0), 2.into()], ResizeMethod::Bilinear)
    });
    assert_refuses(good, &[empty], |x| signal::rfft(c([1, 2]), [x[0].dim(0)]));
    assert_refuses([&[1, 4, 4, 1]], &[[&[1, 5, 4, 1]], [&[1, 1, 4, 1]]], |x| {
        nn::space_to_depth(&x[0], 2)
    });
    assert_refuses([&[2, 2]], &[[&[2, 1]]], |x| tf::batch_to_space(&x[0], &[2], &[[2, 1]]));
    assert_refuses([&[3, 3]], &[[&[3, 1]]], |x| {
        linalg::diag_part_with(&x[0], linalg::DiagOptions::default().k(2..=2))
    });
    assert_refuses([&[1, 4, 4, 1]], &[[&[1, 1, 4, 1]]], |x| {
        tf::image::extract_patches(&x[0], [3, 3], [1, 1], [1, 1], Padding::Valid)
    });
}

#[test]
fn a_layer_refuses_senseless_options_when_it_is_made() {
    let explicit = Padding::Explicit([[1, 1]; 2]);
    for (made, part) in [
        (Dense::new(3, 0).map(drop), "`units`"),
        (Embedding::new(0, 3).map(drop), "`count`"),
        (LSTM::new(3, 0).map(drop), "`units`"),
        (GRU::new(0, 3).map(drop), "`inputs`"),
        (MultiHeadAttention::new(4, 0, 2).map(drop), "`num_heads`"),
        (MultiHeadAttention::new(4, 2, 0).map(drop), "`key_dim`"),
        (Conv2D::new(3, 0, [3, 3]).map(drop), "`filters`"),
        (Conv2D::new(3, 2, [3, 0]).map(drop), "`kernel_size`"),
        (Conv2DTranspose::builder(3, 2, [3, 3]).strides([0, 1]).build().map(drop), "`strides`"),
        (Conv1D::builder(3, 2, [3]).dilations([0]).build().map(drop), "`dilations`"),
        (Conv1D::builder(3, 2, [3]).padding(explicit).build().map(drop), "explicit"),
        (DepthwiseConv2D::new(3, 0, [3, 3]).map(drop), "`depth_multiplier`"),
        (LayerNorm::new(0).map(drop), "`features`"),
        (LayerNorm::builder(2).epsilon(-1.0).build().map(drop), "epsilon"),
        (BatchNorm::builder(2).epsilon(f64::INFINITY).build().map(drop), "epsilon"),
        (BatchNorm::builder(2).momentum(f64::NAN).build().map(drop), "momentum"),
        (Dropout::new(f64::NAN).map(drop), "rate"),
    ] {
        assert_fails(made, InvalidArgument, part);
    }
}

#[test]
fn an_initializer_refuses_parameters_that_describe_no_values() {
    for initializer in [
        Initializer::Constant(f64::NAN),
        Initializer::Constant(1e5),
        Initializer::RandomUniform { minval: 1.0, maxval: -1.0 },
        Initializer::RandomNormal { mean: 0.0, stddev: -1.0 },
        Initializer::TruncatedNormal { mean: f64::INFINITY, stddev: 1.0 },
    ] {
        assert_fails(initializer.sample([2], DType::F16).check(), InvalidArgument, "no values");
    }
}

#[test]
fn ops_and_losses_refuse_senseless_options() {
    let (x, f32) = (c([[1, 2]]), DType::F32);
    let averaged = |factor| {
        let options = BatchNormOptions::default().exponential_avg_factor(factor);
        let [y, ..] = nn::fused_batch_norm(&x, [1, 1], [0, 0], [0, 0], [1, 1], options);
        y
    };
    for (failed, part) in [
        (random::uniform([2], 1, 0, f32), "bounds"),
        (random::stateless_uniform([2], [1, 2], 0, f64::INFINITY, f32), "bounds"),
        (random::normal([2], 0, [1, -1], f32), "deviation"),
        (random::truncated_normal([2], f64::NAN, 1, f32), "finite"),
        (losses::huber(&x, &x, 0.0), "delta"),
        (losses::huber(&x, &x, f64::NAN), "delta"),
        (nn::layer_norm(&x, 1, 0, f64::NAN), "epsilon"),
        (nn::local_response_normalization(&x, 1, f64::NAN, 1.0, 0.5), "bias"),
        (nn::weighted_cross_entropy_with_logits(&x / 2, &x, -1), "weight"),
        (tf::clip_by_norm(&x, -1, ..), "limit"),
        (tf::clip_by_global_norm([&x], f64::NAN).0.remove(0), "limit"),
        (averaged(1.5), "factor"),
    ] {
        assert_fails(failed.check(), InvalidArgument, part);
    }
}

#[test]
fn given_gradients_and_tangents_must_have_the_shapes_of_their_tensors() {
    let (good, bad): ([&[usize]; 2], [[&[usize]; 2]; 2]) =
        ([&[3], &[3]], [[&[3], &[1]], [&[1], &[3]]]);
    // Fails in place of a result, as an op would.
    let or_failed = |result: Result<Tensor>| result.unwrap_or_else(|_| c([1, 2]) + c([1, 2, 3]));
    assert_refuses(good, &bad, |x| {
        let tape = watching(&x[0]);
        or_failed(tape.gradient_with(tf::sin(&x[0]), &x[1], &x[0]))
    });
    assert_refuses(good, &bad, |x| {
        let forward = tf::ForwardAccumulator::new(&x[0], &x[1]);
        or_failed(forward.and_then(|forward| forward.jvp(tf::sin(&x[0]))))
    });
    assert_refuses(good, &bad, |x| {
        let (tape, given) = (watching(&x[0]), x[1].clone());
        let y = tf::custom_gradient(&x[0], |x| Ok((x * 2, move |_: Tensor| Ok(given.clone()))));
        or_failed(y.and_then(|y| tape.gradient(y, &x[0])))
    });
}
