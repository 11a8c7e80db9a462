//! Labels that are classes, as the numbers or the vectors that a loss takes.

use anyhow::{Context, Result, bail, ensure};
use tapeflow::{self as tf, Shape, Tensor};

use super::supervision::{Labelled, Labels, first_text};
use crate::data::source::position;
use crate::messages::note;

/// What a loss takes for labels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Numbers,
    OneHot,
    /// A label of 0 or 1 for each score.
    Flags,
    Quantities,
}

impl Form {
    /// That of the loss which Keras calls `name`.
    pub(super) fn of(name: &str) -> Self {
        match name {
            "ctc" | "categorical_generalized_cross_entropy" => Self::Numbers,
            _ if name.starts_with("sparse_") => Self::Numbers,
            _ if name.starts_with("categorical_") || name == "kl_divergence" => Self::OneHot,
            _ if name.starts_with("binary_") || name.ends_with("hinge") => Self::Flags,
            _ => Self::Quantities,
        }
    }
}

/// How the labels of one output are given to its loss.
pub(super) struct Coding {
    pub(super) form: Form,
    /// The classes in the order of their scores, if they have names.
    pub(super) names: Option<Vec<String>>,
    /// The length of the vectors that the classes' numbers become.
    pub(super) one_hot: Option<usize>,
}

/// The classes that a model's file names, and whether others may replace them.
#[derive(Default)]
pub(super) struct Known {
    pub(super) names: Option<Vec<String>>,
    pub(super) may_change: bool,
}

impl Coding {
    /// For the `labels` of `data`, and an output of this `shape`.
    pub(super) fn new(
        data: &Labelled,
        labels: &Labels,
        form: Form,
        shape: Option<&Shape>,
        known: Known,
    ) -> Result<Self> {
        let Labels { column, key, .. } = labels;
        let width = shape.and_then(|own| if own.rank() < 2 { Some(1) } else { own.iter().last()? });
        let Some(found) = &column.names else {
            let is_column = matches!(column.values.dims()?, [_] | [_, 1]);
            let are_numbers =
                form == Form::OneHot && is_column && shape.is_some_and(|own| own.rank() == 2);
            return Ok(Self {
                form,
                names: None,
                one_hot: width.filter(|&own| are_numbers && own > 1),
            });
        };
        let (path, count) = (&data.path, found.len());
        let width = width.unwrap_or(count);
        ensure!(
            form != Form::Quantities || width == count && count > 1,
            "the labels {key:?} of {path:?} should be numbers for this loss, but one is {}",
            first_text(column, &*data.source)?
        );
        let mut spellings: Vec<_> = found.iter().map(|name| (name.to_lowercase(), name)).collect();
        spellings.sort();
        let twins = spellings.windows(2).find(|own| own[0].0 == own[1].0);
        let scored = width.max(2);
        let names = match known.names.filter(|own| own.len() == scored) {
            Some(own)
                if !known.may_change || found.iter().all(|name| position(&own, name).is_some()) =>
            {
                own
            }
            _ if count == scored => {
                if let Some(pair) = twins {
                    note(format_args!(
                        "{:?} and {:?} are taken for two classes",
                        pair[0].1, pair[1].1
                    ));
                }
                found.clone()
            }
            // Such labels are what a CSV file would give as numbers.
            _ if found
                .iter()
                .all(|name| name.parse().is_ok_and(|own: usize| own < scored.min(10))) =>
            {
                (0..scored).map(|class| class.to_string()).collect()
            }
            _ => {
                let hint = match twins {
                    Some(pair) => {
                        format!("{:?} and {:?} differ only in their case", pair[0].1, pair[1].1)
                    }
                    None if known.may_change => {
                        format!("--classes {count} gives it a new last layer")
                    }
                    None => "it names none of its own to tell which is which".to_owned(),
                };
                bail!(
                    "{path:?} has {count} classes, {}, and the model scores {scored}; {hint}",
                    listed(found)
                );
            }
        };
        Ok(Self {
            form,
            names: Some(names),
            one_hot: (form != Form::Numbers && width > 1).then_some(width),
        })
    }

    /// The `labels` of `data`, with each class as its number here.
    pub(super) fn numbered(
        &self,
        data: &Labelled,
        Labels { column, key, .. }: &Labels,
    ) -> Result<Tensor> {
        let (path, values) = (&data.path, &column.values);
        let (found, names) = match (&column.names, &self.names) {
            (Some(found), Some(names)) if found != names => (found, names),
            (Some(_), None) => bail!(
                "the labels {key:?} of {path:?} should be numbers, but one is {}",
                first_text(column, &*data.source)?
            ),
            (None, _) if self.one_hot.is_some() => {
                let count = self.one_hot.unwrap_or_default();
                let values = tf::cast(values, tf::DType::F64);
                let nearest = tf::clip_by_value(tf::round(&values), 0, count - 1);
                if let Some(place) = data.source.place_of_false(&tf::equal(&nearest, values))? {
                    bail!("a label of {path:?} is not a whole number in 0..{count}{place}");
                }
                return Ok(tf::cast(nearest, tf::DType::I32));
            }
            _ => return Ok(values.clone()),
        };
        let number = |name: &String| {
            let unknown = || {
                format!("{path:?} has the class {name:?}, and the model scores {}", listed(names))
            };
            position(names, name).map(|own| own as i32).with_context(unknown)
        };
        Ok(tf::gather(
            found.iter().map(number).collect::<Result<Vec<_>>>()?,
            tf::cast(values, tf::DType::I32),
            0,
        ))
    }
}

pub(super) fn listed(names: &[String]) -> String {
    const MOST: usize = 12;
    format!(
        "{:?}{}",
        &names[..names.len().min(MOST)],
        if names.len() > MOST { " and more" } else { "" }
    )
}
