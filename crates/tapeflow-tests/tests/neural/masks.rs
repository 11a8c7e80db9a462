//! Where masks come from, how far they go, and which layers refuse them.

use tf::layers::*;
use tf::nn;

use crate::prelude::*;

fn text() -> SequentialBuilder {
    Sequential::builder([-1]).layer(Embedding::builder(9, 4).mask_zero(true).build().unwrap())
}

fn mask_of(layer: impl Layer, x: Tensor, mask: Option<Tensor>) -> Option<Vec<bool>> {
    layer.forward_masked(x, mask, Mode::Inference).1.map(|mask| mask.to_vec().unwrap())
}

#[test]
fn padding_changes_nothing_in_a_model_of_layers_that_take_masks() -> Result<()> {
    let inner = Sequential::builder([-1, 4]).batch_norm().dense(3).map(nn::gelu).build()?;
    let model = text()
        .layer(inner)
        .with(RmsNorm::new)
        .with(|inputs| PReLU::new([inputs]))
        .with(|inputs| Bidirectional::of(|| GRU::builder(inputs, 2).return_sequences(true).build()))
        .global_average_pooling()
        .build()?;
    let (bare, padded) = (tf::constant([[3, 5, 8]]), tf::constant([[0, 3, 5, 0, 8, 0]]));
    assert_is(model.forward(padded, Mode::Training), model.forward(bare, Mode::Training));
    Ok(())
}

#[test]
fn a_layer_that_would_count_padding_refuses_a_mask_until_it_is_dropped() -> Result<()> {
    let refusal = r#"in layer 1 "conv1d" (Conv1D)"#;
    assert_fails(text().conv1d(2, [2]).build(), ErrorKind::Unsupported, refusal);
    assert_fails(text().global_max_pooling().build(), ErrorKind::Unsupported, "given a mask");
    text().drop_mask().conv1d(2, [2]).build()?;

    let model = Sequential::builder([2, 1]).flatten().build()?;
    let mask = Some(tf::constant([[true, false]]));
    let (y, _) = model.forward_masked(c([[[1], [2]]]), mask, Mode::Inference);
    assert_fails(y.check(), ErrorKind::Unsupported, r#"in layer 0 "flatten" (Flatten)"#);
    let (y, _) = Flatten.forward_masked(c([[1]]), Some(tf::constant([[true]])), Mode::Inference);
    assert_fails(y.check(), ErrorKind::Unsupported, "given a mask");
    Ok(())
}

#[test]
fn a_function_passes_a_mask_on_while_the_steps_remain() -> Result<()> {
    let ids = || tf::constant([[1, 0, 2, 3]]);
    let kept = mask_of(text().map(tf::tanh).build()?, ids(), None);
    assert_eq!(kept.unwrap(), [true, false, true, true]);
    let squeezed = text().dense(1).map(|x| tf::squeeze(x, -1)).build()?;
    assert_eq!(mask_of(squeezed, ids(), None).unwrap(), [true, false, true, true]);
    let summed = text().map(|x| tf::reduce_sum(x, 1)).build();
    assert_fails(summed, ErrorKind::Unsupported, "`drop_mask`");

    let shortened = text().map(|x| x.slice(s![.., 1..])).build()?.forward(ids(), Mode::Inference);
    assert_fails(shortened.check(), ErrorKind::Shape, "the mask of the result");
    Ok(())
}

#[test]
fn a_layers_own_mask_narrows_the_one_it_is_given() -> Result<()> {
    let given = || Some(tf::constant([[false, true, true]]));
    let of_ids = mask_of(text().build()?, tf::constant([[1, 2, 0]]), given());
    assert_eq!(of_ids.unwrap(), [false, true, false]);

    let x = c([[[1.0, 2.0], [f64::NAN, f64::NAN], [3.0, 4.0]]]);
    assert_is(Masking::new(f64::NAN).call(&x), [[[1, 2], [0, 0], [3, 4]]]);
    assert_eq!(mask_of(Masking::new(f64::NAN), x, given()).unwrap(), [false, false, true]);
    Ok(())
}

#[test]
fn a_mask_follows_the_outputs_of_a_recurrent_layer() -> Result<()> {
    let (x, mask) = (|| tf::ones([1, 2, 1], DType::F32), || Some(tf::constant([[true, false]])));
    let backwards = GRU::builder(1, 1).go_backwards(true);
    assert_eq!(mask_of(backwards.clone().build()?, x(), mask()), None);
    let sequences = backwards.return_sequences(true).build()?;
    assert_eq!(mask_of(sequences, x(), mask()).unwrap(), [false, true]);
    Ok(())
}

#[test]
fn the_mean_of_no_steps_is_zero_and_a_mask_must_fit() {
    let x = c([[[f64::NAN], [f64::NAN]], [[2.0], [f64::NAN]]]);
    let mean = |mask| GlobalAveragePooling::new().forward_masked(x.clone(), mask, Mode::Training).0;
    assert_is(mean(Some(tf::constant([[false, false], [true, false]]))), [[0], [2]]);
    assert_fails(mean(Some(tf::constant([[true, false]]))).check(), ErrorKind::Shape, "the mask");
    assert_fails(mean(Some(c([[1, 0], [1, 0]]))).check(), ErrorKind::DType, "must be bool");
}

#[test]
fn forward_refuses_to_lose_a_mask_that_training_needs() -> Result<()> {
    let (ids, kind) = (|| tf::constant([[1, 0]]), ErrorKind::Unsupported);
    let embedding = Embedding::builder(9, 4).mask_zero(true).build()?;
    assert_fails(embedding.forward(ids(), Mode::Inference).check(), kind, "`forward_masked`");
    let masked = Masking::new(0.0).forward(c([[[1], [0]]]), Mode::Inference);
    assert_fails(masked.check(), kind, "`forward_masked`");

    let tagger = Sequential::builder([-1]).layer(text().dense(2).build()?).build()?;
    assert_fails(tagger.forward(ids(), Mode::Training).check(), kind, "`forward_masked`");
    assert_eq!(tagger.forward(ids(), Mode::Inference).dims()?, [1, 2, 2]);
    Ok(())
}
