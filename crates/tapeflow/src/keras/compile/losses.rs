//! Keras's losses, from their serialised forms.

use serde_json::Value;

use crate::engine::error::{bail, error};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::keras::call::Flow;
use crate::keras::config::json::{identifier, snake_case};
use crate::keras::config::options::Options;
use crate::keras::survey::check_known;
use crate::losses::{self, CrossentropyOptions, Scores};
use crate::neural::labels::{class_numbers, without_unit_axis};
use crate::{Axes, Error, Result, Tensor, constant, one_hot, pow, reduce_sum};

/// Each class, with its options and the short names of its function.
const CLASSES: [(&str, &str, &str); 22] = [
    ("MeanSquaredError", "", "mse"),
    ("MeanAbsoluteError", "", "mae"),
    ("MeanAbsolutePercentageError", "", "mape"),
    ("MeanSquaredLogarithmicError", "", "msle"),
    ("Huber", "delta", "huber_loss"),
    ("LogCosh", "", "logcosh"),
    ("Poisson", "", ""),
    ("KLDivergence", "", "kld kullback_leibler_divergence"),
    ("Hinge", "", ""),
    ("SquaredHinge", "", ""),
    ("CategoricalHinge", "", ""),
    ("CosineSimilarity", "axis=-1", ""),
    ("Dice", "axis", ""),
    ("Tversky", "alpha beta axis", ""),
    ("CTC", "", ""),
    ("BinaryCrossentropy", "from_logits label_smoothing axis=-1", "bce"),
    ("CategoricalCrossentropy", "from_logits label_smoothing axis=-1", ""),
    ("SparseCategoricalCrossentropy", "from_logits label_smoothing ignore_class axis=-1", ""),
    (
        "BinaryFocalCrossentropy",
        "from_logits label_smoothing apply_class_balancing alpha gamma axis=-1",
        "",
    ),
    ("CategoricalFocalCrossentropy", "from_logits label_smoothing alpha gamma axis=-1", ""),
    ("SparseCategoricalFocalCrossentropy", "from_logits ignore_class alpha gamma axis=-1", ""),
    ("CategoricalGeneralizedCrossEntropy", "q", ""),
];

/// How the losses of a batch become one.
#[derive(Clone, Copy)]
pub(crate) enum Reduction {
    Mean,
    /// Over the sum of the examples' weights.
    WeightedMean,
    Sum,
}

pub(crate) struct Loss {
    class: &'static str,
    options: Options,
    pub(crate) reduction: Reduction,
}

/// The class of the loss that has this name, as a class or as a function.
pub(crate) fn class_called(name: &str) -> Option<&'static str> {
    let is_it = |(class, _, short): &&(&str, &str, &str)| {
        name == *class
            || name == snake_case(class)
            || short.split_whitespace().any(|own| own.eq_ignore_ascii_case(name))
    };
    CLASSES.iter().find(is_it).map(|(class, ..)| *class)
}

pub(crate) fn loss(serialized: &Value) -> Result<Loss> {
    let (name, options) = (identifier(serialized), Options::of(serialized));
    let class = class_called(name)
        .ok_or_else(|| error!(Unsupported, "the loss {name:?} is not supported"))?;
    let known =
        ["name reduction dtype", CLASSES.iter().find(|own| own.0 == class).map_or("", |own| own.1)];
    options.0.iter().try_for_each(|(name, value)| check_known(known, class, name, value))?;
    let reductions = [
        ("sum_over_batch_size", Reduction::Mean),
        ("mean", Reduction::Mean),
        ("mean_with_sample_weight", Reduction::WeightedMean),
        ("sum", Reduction::Sum),
    ];
    Ok(Loss { class, reduction: options.choice("reduction", &reductions)?, options })
}

impl Loss {
    /// The loss at each place, and the flags of the places that count if some do not.
    pub(crate) fn each(&self, labels: Tensor, output: &Flow) -> Result<(Tensor, Option<Tensor>)> {
        let (options, y) = (&self.options, widen(output.values.clone()));
        let axes = || {
            Ok::<_, Error>(
                options.get::<Option<Vec<i64>>>("axis")?.map_or(Axes::from(..), Axes::from),
            )
        };
        let values = match self.class {
            class if class.ends_with("Crossentropy") => return self.crossentropy(labels, output),
            "MeanSquaredError" => losses::mean_squared_error(labels, y),
            "MeanAbsoluteError" => losses::mean_absolute_error(labels, y),
            "MeanAbsolutePercentageError" => losses::mean_absolute_percentage_error(labels, y),
            "MeanSquaredLogarithmicError" => losses::mean_squared_logarithmic_error(labels, y),
            "Huber" => losses::huber(labels, y, options.or("delta", 1.0)?),
            "LogCosh" => losses::log_cosh(labels, y),
            "Poisson" => losses::poisson(labels, y),
            "KLDivergence" => losses::kl_divergence(labels, y),
            "Hinge" => losses::hinge(labels, y),
            "SquaredHinge" => losses::squared_hinge(labels, y),
            "CategoricalHinge" => losses::categorical_hinge(labels, y),
            "CosineSimilarity" => losses::cosine_similarity(labels, y),
            "Dice" => losses::dice(labels, y, axes()?),
            "Tversky" => losses::tversky(
                labels,
                y,
                options.or("alpha", 0.5)?,
                options.or("beta", 0.5)?,
                axes()?,
            ),
            "CTC" => losses::ctc(labels, y),
            "CategoricalGeneralizedCrossEntropy" => {
                let q = options.or("q", 0.5)?;
                let chosen = one_hot(class_numbers(without_unit_axis(&labels)?)?, y.dim(-1));
                (1 - pow(reduce_sum(cast_if_needed(chosen, y.dtype()) * y, -1), q)) / q
            }
            other => bail!(Unsupported, "the loss {other:?} is not supported"),
        };
        Ok((values, None))
    }

    /// As in Keras, it starts from the logits if a softmax or a sigmoid has made the output.
    fn crossentropy(&self, labels: Tensor, output: &Flow) -> Result<(Tensor, Option<Tensor>)> {
        let (options, is_binary) = (&self.options, self.class.starts_with("Binary"));
        let (y, scores) = match &output.logits {
            Some(logits) => (logits, Scores::Logits),
            None if options.flag("from_logits")? => (&output.values, Scores::Logits),
            None => (&output.values, Scores::Probabilities),
        };
        let mut how =
            CrossentropyOptions::default().label_smoothing(options.or("label_smoothing", 0.0)?);
        if self.class.contains("Focal") {
            how = how.gamma(options.or("gamma", 2.0)?);
            if !is_binary || options.flag("apply_class_balancing")? {
                how = how.alpha(cast_if_needed(
                    options.or("alpha", constant(0.25))?,
                    y.dtype().computed_as(),
                ));
            }
        }
        let ignored = options.get::<Option<i64>>("ignore_class")?;
        let (y, how) =
            (widen(y.clone()), ignored.into_iter().fold(how, CrossentropyOptions::ignore_class));
        Ok(match self.class.starts_with("Sparse") {
            true => {
                let each = losses::sparse_categorical_crossentropy_with(labels, y, scores, how);
                (each.values, ignored.map(|_| each.mask))
            }
            false if is_binary => (losses::binary_crossentropy_with(labels, y, scores, how), None),
            false => (losses::categorical_crossentropy_with(labels, y, scores, how), None),
        })
    }
}
