//! What `--class-weights` does.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use tapeflow::{self as tf, DType, Tensor};

use super::classes::{Coding, Form};
use crate::data::source::position;

/// The most classes that can be weighed.
const MAX_CLASSES: i64 = 1 << 24;

#[derive(Clone)]
pub(super) enum ClassWeights {
    /// Each class counts as much in all as any other.
    Balanced,
    /// Classes by their names or numbers. Any other weighs 1.
    Given(Vec<(String, f32)>),
}

impl FromStr for ClassWeights {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "balanced" {
            return Ok(Self::Balanced);
        }
        let pair = |text: &str| {
            let (class, weight) =
                text.rsplit_once('=').context("expected `balanced`, or CLASS=WEIGHT")?;
            let weight: f32 = weight.trim().parse()?;
            ensure!(weight.is_finite() && weight >= 0.0, "a class cannot weigh {weight}");
            Ok((class.trim().to_owned(), weight))
        };
        text.split(',').map(pair).collect::<Result<_>>().map(Self::Given)
    }
}

impl ClassWeights {
    /// The weight of each of `labels`. Only the training's `rows` count towards a balance.
    pub(super) fn of(&self, labels: &Tensor, coding: &Coding, rows: &Tensor) -> Result<Tensor> {
        let numbers = match labels.dims()? {
            [_, .., 1] => tf::squeeze(labels, -1),
            [_, .., _] if coding.form != Form::Numbers && coding.one_hot.is_none() => {
                tf::argmax(tf::cast(labels, DType::F32), -1)
            }
            _ => labels.clone(),
        };
        let (numbers, classes) = (tf::cast(&numbers, DType::F64), tf::cast(numbers, DType::I64));
        let nearest = tf::cast(tf::clip_by_value(&classes, 0, MAX_CLASSES), DType::F64);
        ensure!(
            tf::reduce_all(tf::equal(nearest, numbers), ..).scalar::<bool>()?,
            "the labels are not classes"
        );
        let count = tf::reduce_max(&classes, ..).scalar::<i64>()? as usize + 1;
        let mut table = vec![1f32; count.max(coding.names.as_ref().map_or(0, Vec::len))];
        match self {
            Self::Balanced => {
                let (all, mut counts) =
                    (tf::gather(&classes, rows, 0).to_vec::<i64>()?, vec![0usize; count]);
                all.iter().for_each(|&class| counts[class as usize] += 1);
                let share = all.len() as f64 / counts.iter().filter(|&&own| own > 0).count() as f64;
                table = counts.iter().map(|&own| (share / own.max(1) as f64) as f32).collect();
            }
            Self::Given(pairs) => {
                for (name, weight) in pairs {
                    let named = coding.names.as_ref().and_then(|names| position(names, name));
                    let own = named.or(name.parse().ok()).and_then(|class| table.get_mut(class));
                    *own.with_context(|| format!("the labels have no class {name:?}"))? = *weight;
                }
            }
        }
        Ok(tf::gather(table, classes, 0))
    }
}
