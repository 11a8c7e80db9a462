//! Losses against Keras.

use tf::TensorSpec;
use tf::losses::{self, CrossentropyOptions, CtcOptions, Scores};
use tf::saved_model::{Exporter, Prediction, Predictor, SavedModel};

use crate::answers::{assert_stored, check, stored};
use crate::prelude::*;

const BOTH_SCORES: [(&str, Scores); 2] =
    [("", Scores::Probabilities), ("_of_logits", Scores::Logits)];

/// Holds the values and gradients of `loss` against a case.
fn of(case: &str, loss: &(dyn Fn(Tensor, Tensor) -> Tensor + Sync)) -> Result<()> {
    check(case, &(), |(), x| Ok(vec![loss(stored(case, "truth").remove(0), x[0].clone())]))
}

fn options() -> CrossentropyOptions {
    CrossentropyOptions::default()
}

#[test]
fn losses_match_keras() -> Result<()> {
    of("mean_squared_error", &losses::mean_squared_error)?;
    of("mean_absolute_error", &losses::mean_absolute_error)?;
    of("log_cosh", &losses::log_cosh)?;
    of("cosine_similarity", &losses::cosine_similarity)?;
    of("hinge", &losses::hinge)?;
    of("hinge_of_flags", &losses::hinge)?;
    of("squared_hinge", &losses::squared_hinge)?;
    of("categorical_hinge", &losses::categorical_hinge)?;
    of("mean_absolute_percentage_error", &losses::mean_absolute_percentage_error)?;
    of("mean_squared_logarithmic_error", &losses::mean_squared_logarithmic_error)?;
    of("poisson", &losses::poisson)?;
    of("dice", &|truth, x| losses::dice(truth, x, ..))?;
    of("dice_of_each", &|truth, x| losses::dice(truth, x, 1))?;
    of("tversky", &|truth, x| losses::tversky(truth, x, 0.3, 0.8, 1))?;
    of("kl_divergence", &losses::kl_divergence)?;
    of("huber", &|truth, x| losses::huber(truth, x, 0.7))?;
    for (suffix, scores) in BOTH_SCORES {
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
    for (truth, prediction) in [
        (c([[1, 2]]), c([[1], [2]])),
        (c([1]), c([[1], [2]])),
        (c([1, 2]), c([[1, 2], [3, 4]])),
        (c([[1, 2], [3, 4]]), c([1, 2])),
    ] {
        let loss = losses::mean_squared_error(truth, prediction);
        assert_fails(loss.check(), ErrorKind::Shape, "the truth");
    }
}

#[test]
fn a_saturated_half_precision_probability_has_a_finite_loss() {
    let certain = tf::cast([1.0], DType::F16);
    let loss = losses::binary_crossentropy([0], certain, Scores::Probabilities);
    assert_is(loss, tf::cast(-f32::EPSILON.ln(), DType::F16));
}

#[test]
fn smoothed_and_focal_cross_entropies_match_keras() -> Result<()> {
    const ALPHA: [f64; 4] = [0.1, 0.5, 1.0, 2.0];
    for (suffix, scores) in BOTH_SCORES {
        let of = |case: &str, loss: &(dyn Fn(Tensor, Tensor) -> Tensor + Sync)| {
            of(&format!("{case}{suffix}"), loss)
        };
        let binary = |case, options: CrossentropyOptions| {
            of(case, &|y, x| losses::binary_crossentropy_with(y, x, scores, options.clone()))
        };
        let categorical = |case, options: CrossentropyOptions| {
            of(case, &|y, x| losses::categorical_crossentropy_with(y, x, scores, options.clone()))
        };
        let sparse = |case, options: CrossentropyOptions| {
            of(case, &|y, x| {
                losses::sparse_categorical_crossentropy_with(y, x, scores, options.clone()).values
            })
        };
        let (smoothed, tuned) =
            (options().label_smoothing(0.2), options().label_smoothing(0.1).gamma(0.5));
        binary("binary_crossentropy_smoothed", smoothed.clone())?;
        binary("binary_focal_crossentropy_tuned", tuned.clone().alpha(0.3))?;
        categorical("categorical_crossentropy_smoothed", smoothed.clone())?;
        categorical("categorical_focal_crossentropy_tuned", tuned.alpha(ALPHA))?;
        sparse("sparse_categorical_crossentropy_ignoring", options().ignore_class(-100))?;
        sparse("sparse_categorical_crossentropy_smoothed", smoothed.ignore_class(-100))?;
        sparse("sparse_categorical_focal_crossentropy", options().gamma(1.5).alpha(ALPHA))?;
        of("binary_focal_crossentropy", &|y, x| losses::binary_focal_crossentropy(y, x, scores))?;
        of("categorical_focal_crossentropy", &|y, x| {
            losses::categorical_focal_crossentropy(y, x, scores)
        })?;
    }
    Ok(())
}

fn mean_ignoring(class: i64, labels: Tensor, logits: Tensor) -> Tensor {
    let options = options().ignore_class(class);
    losses::sparse_categorical_crossentropy_with(labels, logits, Scores::Logits, options).mean()
}

#[test]
fn the_mean_of_a_masked_loss_is_over_what_counts() -> Result<()> {
    of("mean_of_masked", &|labels, logits| mean_ignoring(-100, labels, logits))
}

#[test]
fn an_ignored_place_has_no_loss_and_no_gradient_even_if_it_holds_nan() {
    let logits = c([[0.0, 0.0], [f32::NAN, 1.0]]);
    for (labels, class) in [(tf::constant([1u8, 255]), 255), (c([1, -1]), -1)] {
        let loss = |logits: &Tensor| mean_ignoring(class, labels.clone(), logits.clone());
        assert_is(loss(&logits), 2f32.ln());
        assert_is(d(loss, &logits), [[0.5, -0.5], [0.0, 0.0]]);
    }
    assert_is(mean_ignoring(0, c([0, 0]), logits), 0);
}

#[test]
fn a_focal_loss_keeps_a_finite_gradient_at_extreme_logits() {
    let (focal, logits) = (options().gamma(0.5), c([[200, -200], [-200, 200]]));
    let labels = [[1, 0], [1, 0]];
    let binary =
        |x: &Tensor| losses::binary_crossentropy_with(labels, x, Scores::Logits, focal.clone());
    assert_is(d(binary, &logits), [[0.0, 0.0], [-0.5, 0.5]]);
    let categorical = |x: &Tensor| {
        losses::categorical_crossentropy_with(labels, x, Scores::Logits, focal.clone())
    };
    assert_is(d(categorical, &logits), [[0, 0], [-1, 1]]);
}

#[test]
fn labels_may_be_columns_floats_or_flags() {
    let logits = c([[0.0, 3f32.ln()], [0.0, 3f32.ln()]]);
    let expected = [(4f32 / 3.0).ln(), 4f32.ln()];
    for labels in [tf::constant([[1u8], [0]]), c([1, 0]), tf::constant([true, false])] {
        let sparse = losses::sparse_categorical_crossentropy(&labels, &logits, Scores::Logits);
        assert_is(sparse, expected);
        let column = logits.slice(s![.., 1..]);
        assert_is(losses::binary_crossentropy(&labels, column, Scores::Logits), expected);
    }
    assert_is(losses::mean_squared_error([1, 2], c([[1], [4]])), [0, 4]);
    assert_is(losses::mean_squared_error([[1], [2]], c([1, 4])), [0, 4]);
}

#[test]
fn a_cross_entropy_refuses_bad_labels_and_options() {
    use ErrorKind::{InvalidArgument, Shape};
    let logits = c([[0, 1], [2, 3]]);
    for (labels, options, kind, part) in [
        (c([0.5, 1.0]), options(), InvalidArgument, "not whole"),
        (c([[0, 1], [1, 0]]), options(), Shape, "the numbers of the classes"),
        (c([0, 255]), options().ignore_class(-1), InvalidArgument, "ignore_class"),
        (c([0, 2]), options().label_smoothing(0.1), InvalidArgument, "not the number of a class"),
        (c([0, 1]), options().label_smoothing(1.5), InvalidArgument, "label_smoothing"),
        (c([0, 1]), options().gamma(-1.0), InvalidArgument, "gamma"),
        (c([0, 1]), options().alpha([1, 2, 3]), Shape, "alpha"),
    ] {
        let each =
            losses::sparse_categorical_crossentropy_with(labels, &logits, Scores::Logits, options);
        assert_fails(each.mean().check(), kind, part);
    }
    let binary = |options| {
        losses::binary_crossentropy_with([[0, 1], [1, 0]], &logits, Scores::Logits, options).check()
    };
    assert_fails(binary(options().ignore_class(0)), InvalidArgument, "only for");
    assert_fails(binary(options().alpha(2)), InvalidArgument, "alpha");
}

#[test]
fn ctc_matches_keras() -> Result<()> {
    of("ctc", &losses::ctc)?;
    let given = stored("ctc_with_lengths", "truth");
    let options = CtcOptions::default().blank(3).label_lengths(&given[1]).logit_lengths(&given[2]);
    of("ctc_with_lengths", &|labels, logits| losses::ctc_with(labels, logits, options.clone()))
}

#[test]
fn ctc_counts_the_alignments_of_a_long_sequence() {
    // One label fills any unbroken run of the steps, and each path is as likely as another.
    let (steps, loss) = (300.0f64, losses::ctc([[1]], tf::zeros([1, 300, 3], DType::F64)));
    assert_is(loss, [steps * 3f64.ln() - (steps * (steps + 1.0) / 2.0).ln()]);
}

#[test]
fn ctc_does_not_look_at_padding() {
    let options = CtcOptions::default().label_lengths([1]).logit_lengths([1]);
    let loss = |logits: &Tensor| losses::ctc_with([[1, -100]], logits, options.clone());
    let logits = c([[[0.0, 0.0], [f32::NAN, 0.0]]]);
    assert_is(loss(&logits), [2f32.ln()]);
    assert_is(d(loss, &logits), [[[0.5, -0.5], [0.0, 0.0]]]);
}

#[test]
fn ctc_refuses_labels_that_cannot_be_spelt() {
    let plain = CtcOptions::default();
    for (labels, options, part) in [
        ([[1, 1, 2]], plain.clone(), "too few steps"),
        ([[1, 2, 0]], plain.clone().logit_lengths([1]), "too few steps"),
        ([[1, 0, 2]], plain.clone(), "is the blank"),
        ([[1, 3, 0]], plain.clone(), "not the number of a class"),
        ([[1, 2, 0]], plain.clone().logit_lengths([4]), "longer than its row"),
        ([[1, 2, 0]], plain.clone().label_lengths([-1]), "negative"),
        ([[1, 2, 0]], plain.blank(3), "the blank is not"),
    ] {
        let loss = |x: Tensor| Ok(losses::ctc_with(labels, x, options.clone()));
        let logits = tf::zeros([1, 3, 3], DType::F32);
        assert_fails(tf::function(loss).call(logits.clone()), ErrorKind::InvalidArgument, part);
        assert_fails(loss(logits).and_then(|x| x.check()), ErrorKind::InvalidArgument, part);
    }
}

#[test]
fn ctc_is_exported() -> Result<()> {
    let folder = tapeflow_tests::scratch();
    let specs = [("y", DType::I64, &[-1; 2][..]), ("x", DType::F32, &[-1; 3])];
    let inputs = specs.map(|(name, dtype, sizes)| (name, TensorSpec::new(dtype, sizes)));
    Exporter::new(&())
        .signature("loss", inputs, |x| Ok([("loss", losses::ctc(&x["y"], &x["x"]))]))?
        .save(folder.path().join("model"))?;
    let model = SavedModel::load(folder.path().join("model"))?;
    let inputs = [("y", stored("ctc", "truth").remove(0)), ("x", stored("ctc", "x").remove(0))];
    assert_stored("ctc", "y", &[model.signature("loss")?.call(inputs)?.remove("loss")?])
}

/// The losses of a loaded model that only applies `activation`, and their gradients. It is traced,
/// so that the logits are found.
fn of_loaded(
    activation: fn(&Tensor) -> Tensor,
    x: Tensor,
    loss: impl Fn(Prediction) -> Tensor + Send + Sync,
) -> Result<(Tensor, Tensor)> {
    let folder = tapeflow_tests::scratch();
    Exporter::new(&())
        .signature("serve", [("x", x.spec()?.clone())], |x| Ok([("y", activation(&x["x"]))]))?
        .save(folder.path().join("model"))?;
    let model = SavedModel::load(folder.path().join("model"))?;
    let predictor = Predictor::new(model.signature("serve")?, "y", &[("x", x.clone())].into())?;
    let step = tf::function(|x: Tensor| {
        let tape = watching(&x);
        let each = loss(predictor.predict(&[("x", x.clone())].into(), true)?);
        Ok((each.clone(), tape.gradient(each, &x)?))
    });
    step.call(x)
}

#[test]
fn a_loaded_model_keeps_its_gradient_where_its_probabilities_round_to_zero() -> Result<()> {
    let (softmax, scores) = (|x: &Tensor| tf::nn::softmax(x, -1), Scores::Probabilities);
    let logits = || c([[100, -100]]);
    for (each, slope) in [
        of_loaded(softmax, logits(), |p| p.sparse_categorical_crossentropy([1], scores))?,
        of_loaded(softmax, logits(), |p| p.categorical_crossentropy([[0, 1]], scores))?,
        of_loaded(softmax, logits(), |p| p.binary_crossentropy([[0, 1]], scores))?,
    ] {
        assert_is(each, [200]);
        assert_is(slope, [[1, -1]]);
    }
    let binary = |p: Prediction| p.binary_crossentropy([0, 1], scores);
    let (each, slope) = of_loaded(|x| tf::sigmoid(x), c([200, -300]), binary)?;
    assert_is(each, [200, 300]);
    assert_is(slope, [1, -1]);

    // With no logits to be found, a probability far below Keras's clip still has its gradient.
    let (each, slope) = of_loaded(|x| x * 1e-12, c([2, 4]), binary)?;
    assert_is(each, [0.0, -4e-12f32.ln()]);
    assert_is(slope, [0.0, -0.25]);
    Ok(())
}

#[test]
fn a_loaded_model_refuses_the_wrong_kind_of_scores() {
    let loss = |scores| move |p: Prediction| p.binary_crossentropy([1], scores);
    let twice = of_loaded(|x| tf::sigmoid(x), c([3]), loss(Scores::Logits));
    assert_fails(twice, ErrorKind::InvalidArgument, "`Scores::Probabilities`");
    let never = of_loaded(|x| x * 2, c([3]), loss(Scores::Probabilities));
    assert_fails(never, ErrorKind::InvalidArgument, "`Scores::Logits`");
}

#[test]
fn a_probability_may_pass_one_only_by_rounding() {
    let loss =
        |p: f64| tf::losses::binary_crossentropy(c([[1]]), c([[p]]), Scores::Probabilities).check();
    assert!(loss(1.0 + 1e-6).is_ok());
    assert_fails(loss(1.0 + 1e-4), ErrorKind::InvalidArgument, "predicted probabilities");
}
