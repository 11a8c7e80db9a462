//! Layers against Keras.

use tf::layers::*;
use tf::nn::Padding;

use crate::answers::{REAL_STEPS, assert_stored, check};
use crate::prelude::*;

#[test]
fn conv1d_matches_keras() -> Result<()> {
    let conv = |width| Conv1D::builder(3, 4, [width]);
    for (case, layer) in [
        ("conv1d", conv(3)),
        ("conv1d_same", conv(4).strides([2]).padding(Padding::Same)),
        ("conv1d_causal", conv(3).dilations([2]).padding(Padding::Causal)),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

#[test]
fn conv2d_transpose_matches_keras() -> Result<()> {
    let conv = || Conv2DTranspose::builder(2, 3, [3, 2]);
    for (case, layer) in [
        ("transpose", conv()),
        ("transpose_strided", conv().strides([2, 3])),
        ("transpose_same", conv().strides([2, 2]).padding(Padding::Same).use_bias(false)),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

#[test]
fn depthwise_conv2d_matches_keras() -> Result<()> {
    let conv = || DepthwiseConv2D::builder(2, 2, [2, 3]);
    for (case, layer) in [
        ("depthwise", conv()),
        ("depthwise_same", conv().strides([2, 2]).padding(Padding::Same)),
        ("depthwise_dilated", conv().dilations([2, 1])),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

/// Backwards, over some steps only, and from the state that follows the sequences in `x`.
fn masked(x: &[Tensor]) -> RecurrentOptions {
    RecurrentOptions::default().initial_state(x[1..].to_vec()).mask(REAL_STEPS).go_backwards(true)
}

fn flattened(result: Recurred) -> Vec<Tensor> {
    [vec![result.sequences], result.state].concat()
}

#[test]
fn lstm_matches_keras() -> Result<()> {
    let lstm = LSTM::new(3, 4)?;
    assert_stored("lstm", "first_bias", &[lstm.bias().value()])?;
    let recurrent = lstm.recurrent_kernel().value();
    assert_is(tf::einsum("ik,jk->ij", [&recurrent, &recurrent]), tf::eye(4, DType::F32));
    check("lstm", &lstm, |lstm, x| Ok(vec![lstm.call(&x[0])]))?;
    check("lstm_masked", &lstm, |lstm, x| lstm.run(&x[0], masked(x)).map(flattened))
}

#[test]
fn gru_matches_keras() -> Result<()> {
    let gru = GRU::new(3, 4)?;
    assert_stored("gru", "first_bias", &[gru.bias().value()])?;
    check("gru", &gru, |gru, x| Ok(vec![gru.call(&x[0])]))?;
    check("gru_masked", &gru, |gru, x| gru.run(&x[0], masked(x)).map(flattened))
}
