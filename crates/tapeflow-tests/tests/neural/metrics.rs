//! Metrics against Keras.

use tf::losses::{self, CrossentropyOptions, Scores};
use tf::metrics::*;
use tf::{IntoTensor, TensorSpec};

use crate::answers::{assert_stored, stored};
use crate::prelude::*;

/// Holds a metric against the case of its name, over uneven batches. It does so without and with
/// weights, eagerly and in a trace that knows no size.
fn check(label: &str, metric: impl Metric) -> Result<()> {
    let case = format!("metric/{}/{label}", metric.name());
    let inputs = stored(&case, "x");
    assert!(!inputs.is_empty(), "there is no case {case}");
    let both = |x: Vec<Tensor>| {
        let sums = |weights| metric.sums(x[0].clone(), x[1].clone(), weights);
        Ok(tf::stack([sums(None), sums(Some(x[2].clone()))], 0))
    };
    let any_size = |x: &Tensor| TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()]);
    let traced = tf::function(both).input_signature(inputs.iter().map(any_size));
    for sums in [&both as &dyn Fn(Vec<Tensor>) -> Result<Tensor>, &|x| traced.call(x)] {
        let batches = [0..1, 1..27, 27..40].map(|rows| {
            let batch = inputs.iter().map(|x| x.slice(s![rows.clone()])).collect();
            Ok(tf::cast(sums(batch)?, DType::F64))
        });
        let totals = tf::add_n(batches.into_iter().collect::<Result<Vec<_>>>()?);
        let result = |row: i32| Ok(c(metric.result(&totals.slice(s![row]).to_vec()?)));
        assert_stored(&case, "y", &[0, 1].map(result).into_iter().collect::<Result<Vec<_>>>()?)?;
    }
    Ok(())
}

/// The metric of one batch.
fn measure(metric: impl Metric, y_true: impl IntoTensor, y_pred: impl IntoTensor) -> Result<f64> {
    let mut total = Accumulator::new(metric);
    total.update(y_true, y_pred)?;
    total.result()
}

#[test]
fn accuracies_match_keras() -> Result<()> {
    for label in ["numbers", "one_hot", "binary", "equal", "steps"] {
        check(label, Accuracy::new())?;
    }
    check("several", Accuracy::new().threshold(0.25))?;
    check("two", TopKCategoricalAccuracy::new(2))
}

#[test]
fn precision_and_recall_match_keras() -> Result<()> {
    for label in ["binary", "several"] {
        check(label, Precision::new())?;
        check(label, Recall::new())?;
    }
    check("threshold", Precision::new().threshold(0.7))?;
    check("threshold", Recall::new().threshold(0.7))?;
    check("top", Precision::new().top_k(2))?;
    check("top", Recall::new().top_k(2))?;
    check("class", Precision::new().top_k(1).threshold(0.5).class_id(2))?;
    check("class", Recall::new().top_k(1).threshold(0.5).class_id(2))
}

#[test]
fn f_scores_match_keras() -> Result<()> {
    check("macro", F1Score::new())?;
    check("micro", F1Score::new().average(Average::Micro))?;
    check("weighted", F1Score::new().average(Average::Weighted))?;
    check("binary", F1Score::new())?;
    check("several", F1Score::new().threshold(0.6).beta(2.0))
}

#[test]
fn areas_match_keras() -> Result<()> {
    check("binary", Auc::new())?;
    check("logits", Auc::new().from_logits(true).num_thresholds(7))?;
    check("precision_recall", Auc::new().curve(Curve::PrecisionRecall))?;
    check("coarse", Auc::new().curve(Curve::PrecisionRecall).num_thresholds(4))
}

#[test]
fn intersections_over_unions_match_keras() -> Result<()> {
    check("scores", MeanIoU::new(4).ignore_class(255))?;
    check("absent", MeanIoU::new(6))?;
    check("some", MeanIoU::new(4).target_class_ids([1, 3]))?;
    check("binary", MeanIoU::new(2))?;
    check("binary", MeanIoU::new(2).threshold(0.5))
}

#[test]
fn errors_match_keras() -> Result<()> {
    for label in ["several", "column"] {
        check(label, MeanAbsoluteError::new())?;
        check(label, MeanSquaredError::new())?;
        check(label, RootMeanSquaredError::new())?;
        check(label, MeanAbsolutePercentageError::new())?;
        check(label, R2Score::new())?;
    }
    check("variance", R2Score::new().variance_weighted(true))?;
    check("mean", Mean::new("huber", |y_true, y_pred| losses::huber(y_true, y_pred, 1.0)))
}

fn classifiers() -> [Box<dyn Metric>; 8] {
    let entropy = |y, p| losses::sparse_categorical_crossentropy(y, p, Scores::Probabilities);
    [
        Box::new(Accuracy::new()),
        Box::new(TopKCategoricalAccuracy::new(2)),
        Box::new(Precision::new()),
        Box::new(Recall::new()),
        Box::new(F1Score::new()),
        Box::new(Auc::new()),
        Box::new(MeanIoU::new(3)),
        Box::new(Mean::new("entropy", entropy)),
    ]
}

const SHARES: [[f32; 3]; 3] = [[0.625, 0.25, 0.125], [0.125, 0.75, 0.125], [0.25, 0.125, 0.625]];

#[test]
fn labels_may_be_columns_floats_or_flags() {
    for metric in classifiers() {
        let sums = |labels| metric.sums(labels, c(SHARES), None);
        for labels in [tf::constant([[0u8], [1], [1]]), c([0, 1, 1]), tf::greater([0, 1, 1], 0)] {
            assert_is(sums(labels), sums(tf::constant([0, 1, 1])));
        }
    }
    for metric in &classifiers()[..7] {
        let sums = |labels| metric.sums(labels, c(SHARES), None);
        assert_is(sums(c([0, 1, 1])), sums(tf::one_hot([0, 1, 1], 3)));
    }
}

#[test]
fn sums_of_half_precision_scores_are_f32_and_of_double_precision_f64() {
    for metric in classifiers() {
        for (scores, sums) in [(DType::F16, DType::F32), (DType::F64, DType::F64)] {
            let found = metric.sums(c([0, 1, 1]), tf::cast(SHARES, scores), Some(c([1, 2, 3])));
            assert_eq!(found.spec().unwrap().dtype(), sums, "{}", metric.name());
        }
    }
}

#[test]
fn a_weight_of_zero_hides_nan_and_labels_that_are_no_class() {
    let hides = |metric: &dyn Metric, labels: Tensor, padding: Tensor| {
        let scores = tf::concat([c(SHARES), c([[f32::NAN, 9.0, f32::INFINITY]])], 0);
        let padded = tf::concat([&labels, &padding], 0);
        let found = metric.sums(padded, scores, Some(tf::constant([true, true, true, false])));
        assert_is(found, metric.sums(labels, c(SHARES), None));
    };
    for metric in classifiers() {
        hides(&*metric, tf::constant([0, 1, 1]), tf::constant([-100]));
        hides(&*metric, c([0, 1, 1]), c([f32::NAN]));
    }
    let (binary, percentage) = (Accuracy::new().threshold(0.5), MeanAbsolutePercentageError::new());
    for metric in [&binary as &dyn Metric, &percentage, &R2Score::new(), &Auc::new()] {
        hides(metric, tf::eye(3, DType::F32), c([[f32::NAN, -1.0, 0.0]]));
    }
}

#[test]
fn an_ignored_class_is_left_out() -> Result<()> {
    assert_eq!(measure(Accuracy::new().ignore_class(255), [0u8, 255, 1], SHARES)?, 0.5);
    assert_eq!(measure(Accuracy::new().ignore_class(-1), [0, -1, 1], [0.2, 7.0, 0.4])?, 0.5);
    assert_eq!(measure(TopKCategoricalAccuracy::new(2).ignore_class(-1), [1, -1, 1], SHARES)?, 0.5);
    let entropy = Mean::new("entropy", |y, p| {
        let options = CrossentropyOptions::default().ignore_class(-1);
        losses::sparse_categorical_crossentropy_with(y, p, Scores::Probabilities, options)
    });
    assert_is(c(measure(entropy, [1, -1, 1], SHARES)?), 32f32.ln() / 2.0);
    Ok(())
}

#[test]
fn logits_given_as_probabilities_are_an_error_that_names_the_option() -> Result<()> {
    let (labels, logits) = ([1, 0, 1], [[0.3], [-2.0], [4.0]]);
    for (result, option) in [
        (measure(Accuracy::new(), labels, logits), "`threshold`"),
        (measure(Precision::new(), labels, logits), "`threshold`"),
        (measure(Recall::new(), labels, logits), "`threshold`"),
        (measure(F1Score::new(), labels, logits), "`threshold`"),
        (measure(MeanIoU::new(2), labels, logits), "`threshold`"),
        (measure(Auc::new(), labels, logits), "`from_logits`"),
    ] {
        assert_fails(result, ErrorKind::InvalidArgument, option);
    }
    assert_eq!(measure(Accuracy::new().threshold(0.0), labels, logits)?, 1.0);
    assert_eq!(measure(Recall::new().threshold(0.0), labels, logits)?, 1.0);
    Ok(())
}

#[test]
fn labels_and_weights_that_do_not_fit_are_refused() {
    for metric in classifiers() {
        let sums = |labels, weights| metric.sums(labels, c(SHARES), weights).check();
        assert!(sums(c([0, 1, 3]), None).is_err(), "{}", metric.name());
        assert_fails(sums(c([0.0, 1.0, 0.5]), None), ErrorKind::InvalidArgument, "not whole");
        assert_fails(sums(c([0]), None), ErrorKind::Shape, "should be");
        assert_fails(sums(c([[0, 1]; 3]), None), ErrorKind::Shape, "should be");
        assert_fails(sums(c([0, 1, 1]), Some(c([1]))), ErrorKind::Shape, "the weights");
    }
    let signs = measure(Accuracy::new(), [-1, 1], [0.2, 0.7]);
    assert_fails(signs, ErrorKind::InvalidArgument, "the labels must be between 0 and 1");
    let lone = measure(Recall::new().top_k(1), [0, 1], [0.2, 0.7]);
    assert_fails(lone, ErrorKind::Shape, "two classes");
    let broadcast = measure(MeanAbsoluteError::new(), [1, 2, 3], SHARES);
    assert_fails(broadcast, ErrorKind::Shape, "the truth");
    let reduced = Mean::new("dice", |y, p| losses::dice(y, p, ..));
    assert_fails(measure(reduced, SHARES, SHARES), ErrorKind::Shape, "for each example");
}

#[test]
fn options_out_of_range_are_refused() {
    let labels = [0, 1, 1];
    for (result, part) in [
        (measure(TopKCategoricalAccuracy::new(0), labels, SHARES), "the k of"),
        (measure(Precision::new().top_k(0), labels, SHARES), "the k of"),
        (measure(Precision::new().class_id(3), labels, SHARES), "class_id"),
        (measure(Recall::new().threshold(f64::NAN), labels, SHARES), "threshold"),
        (measure(F1Score::new().beta(0.0), labels, SHARES), "beta"),
        (measure(Auc::new().num_thresholds(1), labels, SHARES), "num_thresholds"),
        (measure(MeanIoU::new(3).target_class_ids([3]), labels, SHARES), "target_class_ids"),
        (measure(MeanIoU::new(2), labels, SHARES), "num_classes"),
    ] {
        assert_fails(result, ErrorKind::InvalidArgument, part);
    }
}

#[test]
fn r2_keeps_its_digits_far_from_zero() -> Result<()> {
    let (truth, prediction) = (c([0, 2, 4, 6]) + 1e6, c([1, 2, 4, 6]) + 1e6);
    assert_eq!(measure(R2Score::new(), truth, prediction)?, 1.0 - 1.0 / 20.0);
    assert_eq!(measure(R2Score::new(), [0.1; 3], [0.1; 3])?, 1.0);
    assert_eq!(measure(R2Score::new(), [0.1; 3], [0.2; 3])?, 0.0);
    Ok(())
}

#[test]
fn an_accumulator_takes_sums_from_a_trace_and_is_reset() -> Result<()> {
    let metric = MeanAbsoluteError::new().named("mae");
    let step = tf::function(|x: Tensor| Ok(metric.sums(tf::zeros_like(&x), x, None)));
    let mut total = Accumulator::new(metric.clone());
    total.add(step.call(c([1, 2, 3]))?)?;
    total.add(step.call(c([10]))?)?;
    assert_eq!(total.result()?, 4.0);
    assert_fails(total.add([1, 2, 3]), ErrorKind::Shape, "mae has 3 sums");

    let inside = tf::function(|x: Tensor| total.clone().update(&x, &x)).call(c([1]));
    assert_fails(inside, ErrorKind::Unsupported, "cannot be traced");
    total.reset();
    assert_fails(total.result(), ErrorKind::InvalidArgument, "mae has had no batch");
    Ok(())
}

#[test]
fn labels_with_the_shape_of_the_scores_must_be_one_hot() {
    let ids = || c([[0, 1, 2], [2, 1, 0]]);
    let sums = MeanIoU::new(3).sums(ids(), ids(), None);
    assert_fails(sums.check(), ErrorKind::InvalidArgument, "one-hot labels");
}

#[test]
fn a_column_of_weights_has_one_for_each_example() {
    let (truth, scores) = (c([[1, 0, 0], [0, 0, 1]]), c([[1, 1, 0], [0, 0, 1]]));
    let sums = Precision::new().sums(truth, scores, Some(c([[1], [2]])));
    assert_eq!(Precision::new().result(&tf::cast(sums, DType::F64).to_vec().unwrap()), 0.75);
}
