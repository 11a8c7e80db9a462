//! Keras's metrics, from their serialised forms.

use std::sync::Arc;

use serde_json::Value;

use super::losses::{class_called, loss};
use super::settings::object;
use crate::engine::error::bail;
use crate::keras::config::json::{identifier, snake_case};
use crate::keras::config::options::Options;
use crate::keras::survey::check_known;
use crate::losses::Masked;
use crate::metrics::{Accuracy, Auc, Average, Curve, F1Score, Mean, MeanIoU, Metric, Precision};
use crate::metrics::{R2Score, Recall, RootMeanSquaredError, TopKCategoricalAccuracy};
use crate::neural::labels::paired;
use crate::{DType, Result, Tensor, cast, equal, losses};

/// A metric and its name. What plain accuracy means depends on the output.
pub(crate) fn metric(serialized: &Value, has_one_score: bool) -> Result<(String, Arc<dyn Metric>)> {
    let (given, options) = (identifier(serialized), Options::of(serialized));
    let name = options.or("name", given.to_owned())?;
    let kind = snake_case(given).replace("io_u", "iou");
    let knows = |known| {
        options.0.iter().try_for_each(|(option, value)| {
            check_known(["name dtype", known], given, option, value)
        })
    };
    macro_rules! with {
        ($metric:expr $(, $option:literal $method:ident)*) => {{
            let metric = $metric;
            $(let metric = match options.get($option)? {
                Some(value) => metric.$method(value),
                None => metric,
            };)*
            Arc::new(metric)
        }};
    }
    let metric: Arc<dyn Metric> = match &*kind {
        "accuracy" if serialized.is_object() => Arc::new(Mean::new("accuracy", equality)),
        "accuracy" | "acc" if has_one_score => Arc::new(Accuracy::new().threshold(0.5)),
        "accuracy" | "acc" | "categorical_accuracy" | "sparse_categorical_accuracy" => {
            Arc::new(Accuracy::new())
        }
        "binary_accuracy" => Arc::new(Accuracy::new().threshold(options.or("threshold", 0.5)?)),
        "top_k_categorical_accuracy" | "sparse_top_k_categorical_accuracy" => {
            knows("k from_sorted_ids=false")?;
            Arc::new(TopKCategoricalAccuracy::new(options.or("k", 5)?))
        }
        "precision" => {
            with!(Precision::new(), "thresholds" threshold, "top_k" top_k, "class_id" class_id)
        }
        "recall" => {
            with!(Recall::new(), "thresholds" threshold, "top_k" top_k, "class_id" class_id)
        }
        "f1_score" | "f1score" | "f_beta_score" => {
            let averages = [
                ("macro", Average::Macro),
                ("micro", Average::Micro),
                ("weighted", Average::Weighted),
            ];
            let score = F1Score::new().average(options.choice("average", &averages)?);
            with!(score, "threshold" threshold, "beta" beta)
        }
        "auc" => {
            knows(
                "num_thresholds curve from_logits summation_method=interpolation \
                 thresholds=null multi_label=false num_labels label_weights=null",
            )?;
            let curve =
                options.choice("curve", &[("ROC", Curve::Roc), ("PR", Curve::PrecisionRecall)])?;
            let auc = Auc::new().curve(curve);
            with!(auc, "num_thresholds" num_thresholds, "from_logits" from_logits)
        }
        "r2_score" | "r2score" => {
            knows("class_aggregation num_regressors=0")?;
            let kinds = [("uniform_average", false), ("variance_weighted_average", true)];
            Arc::new(R2Score::new().variance_weighted(options.choice("class_aggregation", &kinds)?))
        }
        "iou" | "mean_iou" | "binary_iou" | "one_hot_iou" | "one_hot_mean_iou" => {
            knows(
                "num_classes target_class_ids ignore_class threshold sparse_y_true sparse_y_pred \
                 axis=-1",
            )?;
            let classes = options.or("num_classes", 2)?;
            let targets: Vec<usize> =
                options.or("target_class_ids", (0..classes.min(1 << 16)).collect())?;
            let iou = MeanIoU::new(classes).target_class_ids(targets);
            with!(iou, "threshold" threshold, "ignore_class" ignore_class)
        }
        "root_mean_squared_error" => Arc::new(RootMeanSquaredError::new()),
        "cosine_similarity" => {
            Arc::new(Mean::new("cosine", |a, b| -losses::cosine_similarity(a, b)))
        }
        _ => {
            let Some(class) = class_called(given.trim_end_matches("Error")).or(class_called(given))
            else {
                bail!(Unsupported, "the metric {given:?} is not supported");
            };
            let loss = loss(&object("losses", class, options.0.clone().into()))?;
            Arc::new(Mean::new(class, move |labels, y: Tensor| {
                match loss.each(labels, &y.clone().into()) {
                    Ok((values, Some(mask))) => Masked { values, mask },
                    Ok((values, None)) => values.into(),
                    Err(error) => Tensor::failed(y.dtype(), error).into(),
                }
            }))
        }
    };
    Ok((name, metric))
}

fn equality(labels: Tensor, y: Tensor) -> Tensor {
    let pair = paired(cast(labels, y.dtype()), y).map(|[a, b]| cast(equal(a, b), DType::F32));
    Tensor::or_failed(DType::F32, pair)
}
