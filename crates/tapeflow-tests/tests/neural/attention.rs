//! Attention against Keras.

use tf::layers::*;
use tf::nn::Mask;

use crate::answers::{REAL_STEPS, check};
use crate::prelude::*;

#[test]
fn multi_head_attention_matches_keras() -> Result<()> {
    let own = MultiHeadAttention::new(4, 2, 3)?;
    check("attention", &own, |layer, x| Ok(vec![layer.call(&x[0], &x[0], Mask::Causal)]))?;
    let cross = MultiHeadAttention::builder(4, 2, 3).value_dim(2).value_features(6);
    check("attention_cross", &cross.output_features(5).build()?, |layer, x| {
        let mask = Mask::Keep(tf::expand_dims(REAL_STEPS, 1));
        Ok(vec![layer.call_with_key(&x[0], &x[1], &x[2], mask)])
    })
}

#[test]
fn a_mask_with_two_axes_is_not_guessed_at() -> Result<()> {
    let (layer, x) = (MultiHeadAttention::new(4, 2, 3)?, tf::ones([2, 2, 4], DType::F32));
    let mask = Mask::Keep(tf::ones([2, 2], DType::Bool));
    assert_fails(layer.call(&x, &x, mask).check(), ErrorKind::Shape, "[batch, queries, keys]");
    Ok(())
}
