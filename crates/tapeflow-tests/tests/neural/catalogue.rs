//! The other layers, models of them, regularisers and constraints, against Keras.

use tf::image::ResizeMethod;
use tf::layers::*;
use tf::nn::{self, Padding};
use tf::{Module, constraints, regularizers};

use crate::answers::{REAL_STEPS, assert_stored, check, stored};
use crate::prelude::*;

fn matches(case: &str, layer: impl Layer + Sync) -> Result<()> {
    check(case, &layer, |layer, x| Ok(vec![layer.forward(x[0].clone(), Mode::Inference)]))
}

fn matches_masked(case: &str, layer: impl Layer + Sync) -> Result<()> {
    check(case, &layer, |layer, x| {
        let mask = Some(tf::constant(REAL_STEPS));
        Ok(vec![layer.forward_masked(x[0].clone(), mask, Mode::Inference).0])
    })
}

fn first<T: Copy, const N: usize>(sizes: [T; 3]) -> [T; N] {
    std::array::from_fn(|axis| sizes[axis])
}

fn pooling<const N: usize>() -> Result<()> {
    let (size, strides) = (first::<_, N>([2, 3, 2]), first([2, 1, 2]));
    matches(&format!("max_pooling{N}"), MaxPooling::new(size))?;
    matches(&format!("average_pooling{N}"), AveragePooling::new(size))?;
    let max = MaxPooling::new([3; N]).strides(strides).padding(Padding::Same);
    matches(&format!("max_pooling{N}_same"), max)?;
    let average = AveragePooling::new([3; N]).strides(strides).padding(Padding::Same);
    matches(&format!("average_pooling{N}_same"), average)?;
    matches(&format!("global_max{N}"), GlobalMaxPooling::new().keepdims(N == 2))?;
    matches(&format!("global_average{N}"), GlobalAveragePooling::new().keepdims(N == 2))
}

#[test]
fn pooling_matches_keras() -> Result<()> {
    pooling::<1>().and(pooling::<2>()).and(pooling::<3>())?;
    matches_masked("global_average_masked", GlobalAveragePooling::new())
}

#[test]
fn reshaping_matches_keras() -> Result<()> {
    matches("flatten", Flatten)?;
    matches("reshape", Reshape::new([2, -1, 5]))?;
    matches("permute", Permute::new([3, 1, 2]))?;
    matches("repeat_vector", RepeatVector::new(3))
}

fn resizing<const N: usize>() -> Result<()> {
    let edges = first::<_, N>([[0, 2], [1, 0], [1, 1]]);
    matches(&format!("zero_padding{N}"), ZeroPadding::new(edges))?;
    matches(&format!("cropping{N}"), Cropping::new(edges))?;
    matches(&format!("up_sampling{N}"), UpSampling::<N>::new(first([2, 3, 1])))
}

#[test]
fn resizing_matches_keras() -> Result<()> {
    resizing::<1>().and(resizing::<2>()).and(resizing::<3>())?;
    let enlarge = |method| UpSampling::new([2, 3]).interpolation(method);
    matches("up_sampling_bilinear", enlarge(ResizeMethod::Bilinear))?;
    matches("up_sampling_bicubic", enlarge(ResizeMethod::Bicubic))
}

#[test]
fn convolutions_match_keras() -> Result<()> {
    let same = Padding::Same;
    matches("plain_conv2d", Conv2D::builder(4, 3, [2, 3]).padding(same).build()?)?;
    matches("conv3d", Conv3D::new(4, 2, [2, 3, 2])?)?;
    let strided = Conv3D::builder(4, 2, [2; 3]).strides([2, 1, 2]);
    matches("conv3d_same", strided.padding(same).build()?)?;
    let transpose = |width| Conv1DTranspose::builder(4, 3, [width]).strides([2]);
    matches("transpose1", transpose(3).build()?)?;
    matches("transpose1_same", transpose(4).padding(same).build()?)?;
    matches("depthwise1", DepthwiseConv1D::builder(4, 2, [3]).dilations([2]).build()?)
}

#[test]
fn grouped_and_separable_convolutions_match_keras() -> Result<()> {
    matches("grouped1", Conv1D::builder(4, 8, [3]).groups(4).build()?)?;
    matches("grouped2", Conv2D::builder(4, 6, [2; 2]).groups(2).build()?)?;
    matches("grouped3", Conv3D::builder(4, 2, [2; 3]).groups(2).build()?)?;
    let strided = SeparableConv1D::builder(4, 3, [3]).strides([2]);
    matches("separable1", strided.padding(Padding::Same).build()?)?;
    matches("separable2", SeparableConv2D::builder(4, 3, [2, 3]).depth_multiplier(2).build()?)
}

#[test]
fn norms_match_keras() -> Result<()> {
    matches("plain_layer_norm", LayerNorm::new(4)?)?;
    matches("layer_norm_no_center", LayerNorm::builder(4).center(false).build()?)?;
    matches("layer_norm_no_scale", LayerNorm::builder(4).scale(false).build()?)?;
    matches("rms_norm", RmsNorm::new(4)?)?;
    matches("group_norm", GroupNorm::new(4, 2)?)?;
    matches("instance_norm", GroupNorm::builder(4, 4).epsilon(0.1).scale(false).build()?)
}

#[test]
fn batch_norm_and_its_statistics_match_keras() -> Result<()> {
    for (case, scale, mask) in [
        ("plain_batch_norm", true, None),
        ("batch_norm_no_scale", false, None),
        ("batch_norm_masked", true, Some(tf::constant(REAL_STEPS))),
    ] {
        let layer = BatchNorm::builder(3).momentum(0.8).scale(scale).build()?;
        check(case, &layer.trainable_variables(), |_, x| {
            Ok(vec![layer.forward_masked(x[0].clone(), mask.clone(), Mode::Training).0])
        })?;
        let statistics = [layer.moving_mean(), layer.moving_variance()].map(Variable::value);
        assert_stored(case, "statistics", &statistics)?;
        assert_stored(case, "inference", &[layer.call(&stored(case, "x")[0], false)])?;
    }
    Ok(())
}

#[test]
fn the_options_of_recurrent_layers_match_keras() -> Result<()> {
    matches("simple_rnn", SimpleRNN::new(3, 4)?)?;
    let plain = SimpleRNN::builder(3, 4).activation(nn::relu).use_bias(false);
    matches_masked("simple_rnn_options", plain.return_sequences(true).go_backwards(true).build()?)?;
    let lstm = LSTM::builder(3, 2).activation(nn::softsign).recurrent_activation(tf::tanh);
    matches("lstm_activations", lstm.return_sequences(true).build()?)?;
    matches_masked("gru_reset_before", GRU::builder(3, 4).reset_after(false).build()?)?;
    let gru = GRU::builder(3, 4).activation(nn::softsign).recurrent_activation(tf::tanh);
    matches("gru_no_bias", gru.use_bias(false).build()?)
}

#[test]
fn bidirectional_layers_match_keras() -> Result<()> {
    use MergeMode::*;
    for (name, mode) in [("concat", Concat), ("sum", Sum), ("mul", Mul), ("ave", Ave)] {
        let both = Bidirectional::of(|| GRU::builder(3, 2).return_sequences(true).build())?;
        matches_masked(&format!("bidirectional_{name}"), both.merge_mode(mode))?;
    }
    // Keras's backward layer is built to go backwards, and so may ours be.
    let backward = LSTM::builder(3, 2).go_backwards(true).build()?;
    let both = Bidirectional::new(LSTM::new(3, 2)?, backward)?;
    matches_masked("bidirectional_last", &both)?;
    check("bidirectional_state", &both, |both, x| {
        let all = both.run(&x[0], RecurrentOptions::default().initial_state(x[1..].to_vec()))?;
        Ok([vec![all.sequences], all.state].concat())
    })
}

#[test]
fn prelu_matches_keras() -> Result<()> {
    matches("prelu", PReLU::new([7, 4])?)?;
    matches("prelu_shared", PReLU::new([1, 1, 4])?)
}

#[test]
fn a_convolutional_model_matches_keras() -> Result<()> {
    let maps = Sequential::builder([4, 5, 4]).conv2d(3, [2, 2]).map(nn::relu).max_pooling([2, 2]);
    matches("vision_model", maps.flatten().dense(2).build()?)
}

#[test]
fn masks_flow_through_a_model_as_in_keras() -> Result<()> {
    let steps = Sequential::builder([-1, 3]).layer(Masking::new(9.0)).dense(3).map(tf::tanh);
    let steps = steps.with(|inputs| LSTM::builder(inputs, 2).return_sequences(true).build());
    matches("padded_model", steps.global_average_pooling().build()?)?;

    let embedding = Embedding::builder(6, 3).mask_zero(true).build()?;
    let text = Sequential::builder([-1]).layer(embedding).gru(2).build()?;
    let ids = tf::constant([[0, 3, 1, 0, 5], [2, 2, 4, 0, 0]]);
    check("text_model", &text, |text, x| {
        Ok(vec![text.forward(ids.clone(), Mode::Training) * &x[0]])
    })
}

#[test]
fn the_penalties_of_a_model_match_keras() -> Result<()> {
    let dense = Dense::builder(4, 3).kernel_regularizer(regularizers::l2(0.1));
    let model = Sequential::builder([4])
        .layer(dense.bias_regularizer(regularizers::l1(0.2)).build()?)
        .layer(ActivityRegularization::new(regularizers::l1_l2(0.1, 0.05)))
        .build()?;
    check("penalised_model", &model, |model, x| {
        let (y, penalties) = with_penalties(model, || model.forward(x[0].clone(), Mode::Training));
        Ok(vec![y, tf::add_n(penalties)])
    })
}

#[test]
fn regularizers_and_constraints_match_keras() -> Result<()> {
    let functions: [(_, &(dyn Fn(Tensor) -> Tensor + Sync)); 9] = [
        ("l1", &regularizers::l1(0.3)),
        ("l2", &regularizers::l2(0.2)),
        ("l1_l2", &regularizers::l1_l2(0.1, 0.2)),
        ("orthogonal_rows", &regularizers::orthogonal(0.5)),
        ("orthogonal_columns", &regularizers::orthogonal_columns(0.5)),
        ("max_norm", &constraints::max_norm(1.0, 0)),
        ("min_max_norm", &constraints::min_max_norm(0.9, 1.1, 0.5, 1)),
        ("unit_norm", &constraints::unit_norm([0, 1])),
        ("non_neg", &constraints::non_neg()),
    ];
    functions.into_iter().try_for_each(|(name, function)| {
        // A weight's sizes are always known.
        let of_weight = |x: &Tensor| function(tf::ensure_shape(x, [4, 3]));
        check(&format!("weights_{name}"), &(), |(), x| Ok(vec![of_weight(&x[0])]))
    })
}
