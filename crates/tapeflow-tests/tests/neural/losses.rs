//! Losses against Keras.

use tf::losses::{self, Scores};

use crate::answers::{check, stored};
use crate::prelude::*;

#[test]
fn losses_match_keras() -> Result<()> {
    let of = |case: &str, loss: &(dyn Fn(Tensor, Tensor) -> Tensor + Sync)| {
        check(case, &(), |(), x| Ok(vec![loss(stored(case, "truth").remove(0), x[0].clone())]))
    };
    of("mean_squared_error", &losses::mean_squared_error)?;
    of("mean_absolute_error", &losses::mean_absolute_error)?;
    of("log_cosh", &losses::log_cosh)?;
    of("cosine_similarity", &losses::cosine_similarity)?;
    of("hinge", &losses::hinge)?;
    of("hinge_of_flags", &losses::hinge)?;
    of("kl_divergence", &losses::kl_divergence)?;
    of("huber", &|truth, x| losses::huber(truth, x, 0.7))?;
    for (suffix, scores) in [("", Scores::Probabilities), ("_of_logits", Scores::Logits)] {
        let case = |kind| format!("{kind}_crossentropy{suffix}");
        of(&case("binary"), &|truth, x| losses::binary_crossentropy(truth, x, scores))?;
        of(&case("categorical"), &|truth, x| losses::categorical_crossentropy(truth, x, scores))?;
        of(&case("sparse_categorical"), &|truth, x| {
            losses::sparse_categorical_crossentropy(truth, x, scores)
        })?;
    }
    Ok(())
}

#[test]
fn a_loss_does_not_broadcast_its_truth() {
    let loss = losses::mean_squared_error([1, 2], c([[1], [2]]));
    assert_fails(loss.check(), ErrorKind::Shape, "the truth");
}

#[test]
fn a_saturated_half_precision_probability_has_a_finite_loss() {
    let certain = tf::cast([1.0], DType::F16);
    let loss = losses::binary_crossentropy([0], certain, Scores::Probabilities);
    assert_is(loss, tf::cast(-f32::EPSILON.ln(), DType::F16));
}
