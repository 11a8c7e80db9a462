//! What Keras's answers cannot show of layers: dropout, freezing, given weights, dtypes and errors.

use tf::initializers::Initializer;
use tf::layers::*;
use tf::nn::{ConvOptions, Padding};
use tf::optimizers::{Optimizer, Sgd};
use tf::{Module, constraints, regularizers};

use crate::prelude::*;

fn noise(shape: impl Into<tf::DynamicShape>) -> Tensor {
    tf::random::normal(shape, 0.0, 1.0, DType::F32)
}

/// Checks that `factors`, of shape `[batch, steps, features]`, are those of a dropout of a half that
/// treats each example and feature alone, and all steps alike.
#[track_caller]
fn assert_whole_features_dropped(factors: Tensor) {
    let first = factors.slice(s![.., 0]);
    assert_is(tf::reduce_max(&factors, 1), &first);
    assert_is(tf::reduce_min(&factors, 1), &first);
    assert_is(&first * (&first - 2), tf::zeros_like(&first));
    let mean = |x: Tensor| tf::reduce_mean(x, ..).scalar::<f32>().unwrap();
    assert!((mean(first.clone()) - 1.0).abs() < 0.2);
    assert!([0, 1].into_iter().all(|axis| mean(tf::math::reduce_std(&first, axis)) > 0.8));
}

#[test]
fn spatial_dropout_zeroes_whole_channels_in_training() -> Result<()> {
    tf::random::set_seed(0);
    let (layer, images) = (SpatialDropout::new(0.5)?, tf::ones([20, 2, 3, 20], DType::F32));
    assert_is(layer.forward(images.clone(), Mode::Inference), &images);
    assert_whole_features_dropped(tf::reshape(layer.forward(images, Mode::Training), [20, 6, 20]));
    Ok(())
}

#[test]
fn recurrent_layers_drop_the_same_features_at_every_step() -> Result<()> {
    tf::random::set_seed(0);
    let linear = SimpleRNN::builder(20, 20).activation(tf::identity).return_sequences(true);
    let (identity, x) = (Initializer::Value(tf::eye(20, DType::F32)), noise([20, 3, 20]));

    let copying = linear.clone().kernel_initializer(identity.clone());
    let copying = copying.recurrent_initializer(Initializer::Zeros).dropout(0.5).build()?;
    assert_is(copying.call(&x), &x);
    assert_whole_features_dropped(copying.forward(x.clone(), Mode::Training) / &x);

    // This layer's state is multiplied by the dropout's factor at each step.
    let holding = linear.kernel_initializer(Initializer::Zeros).recurrent_initializer(identity);
    let options = RecurrentOptions::default().initial_state(vec![tf::ones([20, 20], DType::F32)]);
    let states = holding.recurrent_dropout(0.5).build()?.run(x, options.mode(Mode::Training))?;
    assert_whole_features_dropped(states.sequences / [[1.0], [2.0], [4.0]]);
    Ok(())
}

#[test]
fn gates_with_their_own_dropout_compute_what_joined_gates_do() -> Result<()> {
    fn check<L: Layer + Sync>(make: impl Fn(f64) -> Result<L>) -> Result<()> {
        tf::random::set_seed(0);
        let x = noise([2, 4, 3]);
        let any_size = [tf::TensorSpec::new(DType::F32, [-1; 3])];
        let (rarely, often) = (make(1e-12)?, make(0.5)?);
        let traced =
            tf::function(|x| Ok(rarely.forward(x, Mode::Training))).input_signature(any_size);
        assert_is(traced.call(x.clone())?, rarely.forward(x.clone(), Mode::Inference));
        let draw = || often.forward(x.clone(), Mode::Training).to_vec::<f32>();
        assert_ne!(draw()?, draw()?);
        Ok(())
    }
    check(|rate| LSTM::builder(3, 4).dropout(rate).recurrent_dropout(rate).build())?;
    let gru = |rate| GRU::builder(3, 4).recurrent_dropout(rate);
    check(|rate| gru(rate).reset_after(false).build())?;
    check(|rate| Bidirectional::of(|| gru(rate).build()))
}

#[test]
fn a_layer_has_only_the_variables_that_its_options_need() -> Result<()> {
    let paths = |layer: &dyn Module| {
        layer.named_variables().into_iter().map(|(path, _)| path).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(paths(&LSTM::new(1, 1)?), "kernel recurrent_kernel bias");
    let dropping = LSTM::builder(1, 1).use_bias(false).dropout(0.1).build()?;
    assert_eq!(paths(&dropping), "kernel recurrent_kernel generator/state");
    let centred = BatchNorm::builder(2).scale(false).build()?;
    assert_eq!(paths(&centred), "beta moving_mean moving_variance");
    assert_is(centred.gamma(), [1, 1]);
    Ok(())
}

#[test]
fn a_frozen_batch_norm_runs_as_in_inference() -> Result<()> {
    let x = noise([5, 2]);
    for has_weights in [true, false] {
        let layer = BatchNorm::builder(2).scale(has_weights).center(has_weights).build()?;
        let traced = tf::function(|x: Tensor| Ok(layer.call(x, true)));
        traced.call(x.clone())?;
        let (mean, expected) = (layer.moving_mean().value(), layer.call(&x, false));

        layer.set_trainable(false);
        assert_is(layer.forward(x.clone(), Mode::Training), &expected);
        assert_is(traced.call(x.clone())?, &expected);
        assert_is(layer.moving_mean(), mean);

        layer.set_trainable(true);
        assert_is(tf::reduce_mean(layer.call(&x, true), 0), [0, 0]);
    }
    Ok(())
}

#[test]
fn layers_are_made_from_their_weights() -> Result<()> {
    let kernel = || c([[1, 2, 3], [4, 5, 6]]);
    assert_is(Dense::from_weights(kernel(), c([1, 0, 0]))?.call([[1, 1]]), [[6, 7, 9]]);
    assert!(Dense::from_weights(kernel(), None)?.bias().is_none());
    assert_is(Embedding::from_weights(kernel())?.call([1]), [[4, 5, 6]]);
    assert_is(LayerNorm::from_weights(c([2, 3]), c([1, 0]), 0.0)?.call([[0, 2]]), [[-1, 3]]);
    assert_is(RmsNorm::from_weights(c([2, 3]), 0.0)?.call([[5, -5]]), [[2, -3]]);

    let options = ConvOptions::default().padding(Padding::Causal);
    let conv = Conv1D::from_weights(c([[[1]], [[10]]]), None, options)?;
    assert_is(conv.call([[[1], [2]]]), [[[10], [21]]]);
    let spread = Conv2DTranspose::from_weights(noise([1, 1, 3, 2]), c([0; 3]), Default::default())?;
    assert_eq!(spread.call(noise([1, 4, 4, 2])).dims()?, [1, 4, 4, 3]);

    assert_fails(Dense::from_weights(c([1, 2]), None), ErrorKind::Shape, "[inputs, units]");
    assert_fails(Dense::from_weights(kernel(), c([1, 2])), ErrorKind::Shape, "should be f32[3]");
    assert_fails(Embedding::from_weights(tf::constant([[1]])), ErrorKind::DType, "i32");
    Ok(())
}

#[test]
fn the_forget_gate_starts_open_unless_the_bias_is_given() -> Result<()> {
    let lstm = || LSTM::builder(1, 1).bias_initializer(Initializer::Constant(3.0));
    assert_is(lstm().build()?.bias(), [3, 1, 3, 3]);
    assert_is(lstm().unit_forget_bias(false).build()?.bias(), [3; 4]);
    assert_is(lstm().bias_initializer(Initializer::Value(c([5; 4]))).build()?.bias(), [5; 4]);
    Ok(())
}

#[test]
fn a_builders_constraint_holds_after_a_step() -> Result<()> {
    let dense = Dense::builder(2, 1).kernel_constraint(constraints::unit_norm(0));
    let dense = dense.bias_constraint(constraints::non_neg()).build()?;
    let (sgd, tape) = (Sgd::new(&dense.trainable_variables(), 5.0)?, GradientTape::new());
    let loss = tf::reduce_sum(dense.call([[1, 2]]), ..);
    sgd.minimize(tape, &loss)?;
    assert_is(tf::norm(dense.kernel(), ..), 1);
    assert_is(dense.bias().unwrap(), [0]);
    Ok(())
}

/// Layers for images of 4 channels.
fn of_images(dtype: DType) -> Result<Vec<Box<dyn Layer>>> {
    tf::random::set_seed(0);
    Ok(vec![
        Box::new(SeparableConv2D::builder(4, 2, [2, 2]).dtype(dtype).build()?),
        Box::new(SeparableConv2D::builder(4, 2, [2, 2]).use_bias(false).dtype(dtype).build()?),
        Box::new(Conv2D::builder(4, 2, [2, 2]).groups(2).dtype(dtype).build()?),
        Box::new(GroupNorm::builder(4, 2).center(false).dtype(dtype).build()?),
        Box::new(RmsNorm::builder(4).dtype(dtype).build()?),
        Box::new(PReLU::builder([4]).dtype(dtype).build()?),
        Box::new(UpSampling::new([2, 2]).interpolation(tf::image::ResizeMethod::Bilinear)),
        Box::new(UpSampling::new([2, 2])),
        Box::new(Cropping::new([[1, 0], [0, 1]])),
        Box::new(AveragePooling::new([2, 2])),
        Box::new(GlobalMaxPooling::new()),
        Box::new(Reshape::new([-1, 2])),
        Box::new(Flatten),
        Box::new(SpatialDropout::new(0.0)?),
        Box::new(ActivityRegularization::new(regularizers::l2(0.1))),
    ])
}

#[test]
fn layers_work_in_every_precision() -> Result<()> {
    let x = noise([2, 4, 4, 4]);
    for (dtype, tolerance) in [(DType::F16, 0.01), (DType::BF16, 0.08), (DType::F64, 1e-5)] {
        for (layer, twin) in of_images(dtype)?.into_iter().zip(of_images(DType::F32)?) {
            for (weight, copy) in layer.variables().iter().zip(twin.variables()) {
                copy.assign(tf::cast(weight, copy.dtype()))?;
            }
            let y = layer.forward(tf::cast(&x, dtype), Mode::Training);
            assert_eq!(y.spec()?.dtype(), dtype);
            let expected = twin.forward(x.clone(), Mode::Training);
            tf::debugging::assert_near(tf::cast(y, DType::F32), expected, tolerance, "a layer")?;
        }
    }
    Ok(())
}

#[test]
fn layers_take_an_empty_batch() -> Result<()> {
    for layer in of_images(DType::F32)? {
        let [none, one] =
            [0, 1].map(|batch| layer.forward(noise([batch, 4, 4, 4]), Mode::Training));
        assert_eq!((none.dims()?[0], &none.dims()?[1..]), (0, &one.dims()?[1..]));
    }
    Ok(())
}

#[test]
fn rms_norm_holds_where_the_squares_overflow() -> Result<()> {
    assert_is(RmsNorm::new(2)?.call([[1e30, -1e30], [0.0, 0.0]]), [[1, -1], [0, 0]]);
    Ok(())
}

#[test]
fn impossible_options_are_errors() -> Result<()> {
    let invalid =
        |result: Result<()>, cause| assert_fails(result, ErrorKind::InvalidArgument, cause);
    invalid(Conv2D::builder(4, 3, [1, 1]).groups(2).build().map(drop), "3 filters do not make 2");
    invalid(Conv1D::builder(4, 4, [1]).groups(0).build().map(drop), "`groups` must be above 0");
    invalid(GroupNorm::new(6, 4).map(drop), "6 channels do not make 4 equal groups");
    invalid(SeparableConv1D::new(1, 1, [0]).map(drop), "`kernel_size`");
    invalid(GRU::builder(1, 1).recurrent_dropout(1.0).build().map(drop), "a dropout rate");
    let sequences = GRU::builder(1, 1).return_sequences(true).build()?;
    invalid(Bidirectional::new(GRU::new(1, 1)?, sequences).map(drop), "`return_sequences`");

    let x = noise([2, 3, 4]);
    invalid(Reshape::new([-1, -1]).call(&x).check(), "only one size");
    invalid(Permute::new([0, 1]).call(&x).check(), "axis 0 is the batch");
    invalid(MaxPooling::new([1; 4]).call(&x).check(), "not 4");
    invalid(UpSampling::new([0]).call(&x).check(), "`size` must be above 0");
    invalid(UpSampling::new([2]).interpolation(Default::default()).call(&x).check(), "only images");
    invalid(regularizers::l2(-1.0)(x.clone()).check(), "at least 0, not -1");
    invalid(constraints::min_max_norm(2.0, 1.0, 1.0, 0)(x).check(), "no norm is from 2 to 1");
    Ok(())
}

#[test]
fn inputs_that_do_not_fit_are_errors() -> Result<()> {
    let x = noise([2, 3, 4]);
    let uneven = Bidirectional::new(GRU::new(4, 1)?, GRU::new(4, 2)?)?;
    for (y, cause) in [
        (Reshape::new([5, -1]).call(&x), "12 elements cannot have the shape [5, ?]"),
        (Reshape::new([0, -1]).call(&x), "12 elements"),
        (Cropping::new([[2, 1]]).call(&x), "leaves nothing"),
        (Cropping::new([[usize::MAX; 2]]).call(&x), "leaves nothing"),
        (ZeroPadding::new([[1, 1]; 2]).call(&x), "[batch, size, size, channels]"),
        (GlobalMaxPooling::new().call([[1.0]]), "[batch, size, ..., channels]"),
        (Flatten.call(1.0), "a scalar is no batch"),
        (RmsNorm::new(1)?.call(&x), "the input should be"),
        (GroupNorm::new(2, 2)?.call(&x), "the input should be"),
        (SeparableConv1D::new(2, 1, [1])?.call(&x), "the input should be"),
        (PReLU::new([2, 3, 4])?.call(&x), "the slopes"),
        (uneven.merge_mode(MergeMode::Sum).call(&x), "the backward layer's output"),
        (
            ActivityRegularization::new(tf::abs).forward(x.clone(), Mode::Training),
            "a scalar penalty",
        ),
    ] {
        assert_fails(y.check(), ErrorKind::Shape, cause);
    }
    Ok(())
}
