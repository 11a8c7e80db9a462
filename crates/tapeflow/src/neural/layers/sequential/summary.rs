//! The table that describes a model.

use std::fmt;

use super::step::Step;
use crate::{Module, Variable};

/// What [`Sequential::summary`](super::Sequential::summary) gives. Print it.
///
/// Parameters are the elements of floating-point variables, so the state of a random stream is not
/// among them. A variable that several layers share counts once in the totals.
#[derive(Debug, Clone)]
pub struct Summary {
    /// The heading, and then each layer's name and kind, output shape and parameters.
    rows: Vec<[String; 3]>,
    trainable: usize,
    frozen: usize,
    total: usize,
}

impl Summary {
    pub(super) fn of(steps: &[Step]) -> Self {
        let heading = ["Layer", "Output shape", "Parameters"].map(String::from);
        let row = |step: &Step| {
            let count = grouped(parameters(&step.layer, |_| true));
            [format!("{} ({})", step.name, step.kind), step.output.to_string(), count]
        };
        let layers: Vec<_> = steps.iter().map(|step| &step.layer).collect();
        Self {
            rows: [heading].into_iter().chain(steps.iter().map(row)).collect(),
            trainable: parameters(&layers, Variable::trainable),
            frozen: parameters(&layers, Variable::is_frozen),
            total: parameters(&layers, |_| true),
        }
    }
}

fn parameters(module: &impl Module, counts: fn(&Variable) -> bool) -> usize {
    let mut variables = module.variables();
    variables.retain(|variable| variable.dtype().is_differentiable() && counts(variable));
    variables.iter().filter_map(|variable| variable.shape()?.len()).sum()
}

/// `count`, with commas between the thousands.
pub(crate) fn grouped(count: usize) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let [left, middle, right] = [0, 1, 2].map(|column| width(column).unwrap_or(0));
        let rule = "-".repeat(left + middle + right + 4);
        for (index, [layer, shape, count]) in self.rows.iter().enumerate() {
            writeln!(f, "{layer:left$}  {shape:middle$}  {count:>right$}")?;
            if index == 0 {
                writeln!(f, "{rule}")?;
            }
        }
        let Self { trainable, frozen, total, .. } = *self;
        let [total, trainable, frozen, others] =
            [total, trainable, frozen, total - trainable - frozen].map(grouped);
        write!(
            f,
            "{rule}\n{total} parameters: {trainable} trainable, {frozen} frozen, {others} not trained"
        )
    }
}
