//! The table that describes a model.

use std::fmt;

use serde_json::Value;

use super::config::json::class_of;
use super::config::topology::Argument;
use super::network::Network;
use super::unit::{Unit, dims, distinct};
use crate::layers::grouped;
use crate::{TensorSpec, Variable};

/// What [`Model::summary`](super::Model::summary) gives. Print it.
#[derive(Debug, Clone)]
pub struct Summary {
    name: String,
    /// The heading, and then a row for each call of a layer.
    rows: Vec<[String; 4]>,
    total: usize,
    trainable: usize,
}

fn parameters(unit: &Unit, counts: fn(&Variable) -> bool) -> usize {
    let weights = unit.walk().into_iter().flat_map(|(_, own)| &own.weights);
    let numbered =
        weights.filter(|own| own.key.as_ref().is_some_and(|key| key.parse::<usize>().is_ok()));
    let all = distinct(numbered.map(|own| own.variable.clone()));
    all.iter().filter(|own| counts(own)).map(|own| dims(own).iter().product::<usize>()).sum()
}

/// Shapes as Python prints them.
fn shapes(specs: &[TensorSpec]) -> String {
    let shape = |spec: &TensorSpec| {
        let sizes =
            spec.shape.iter().map(|size| size.map_or("None".to_owned(), |size| size.to_string()));
        format!("({})", sizes.collect::<Vec<_>>().join(", "))
    };
    specs.iter().map(shape).collect::<Vec<_>>().join(", ")
}

impl Summary {
    pub(super) fn of(model: &Unit, network: &Network, document: &Value) -> Self {
        let is_chain = class_of(document) == "Sequential";
        let last = if is_chain { "" } else { "Connected to" };
        let mut rows = vec![["Layer (type)", "Output Shape", "Param #", last].map(String::from)];
        let mut names: Vec<_> =
            network.inputs.iter().map(|(name, _)| name.escape_debug().to_string()).collect();
        for (name, (_, spec)) in names.iter().zip(&network.inputs).filter(|_| !is_chain) {
            rows.push([
                format!("{name} (InputLayer)"),
                shapes(std::slice::from_ref(spec)),
                "0".into(),
                "-".into(),
            ]);
        }
        for step in &network.steps {
            let name = step.unit.name.escape_debug().to_string();
            let sources = step.arguments.values().flat_map(Argument::tensors).filter(|_| !is_chain);
            let sources: Vec<_> = sources.map(|source| &*names[source.step]).collect();
            let count = grouped(parameters(&step.unit, |_| true));
            rows.push([
                format!("{name} ({})", step.unit.class.escape_debug()),
                shapes(&step.specs),
                count,
                sources.join(", "),
            ]);
            names.push(name);
        }
        let (total, trainable) =
            (parameters(model, |_| true), parameters(model, Variable::trainable));
        Self { name: model.name.clone(), rows, total, trainable }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let [left, middle, right] = [0, 1, 2].map(|column| width(column).unwrap_or(0));
        let rule = "-".repeat(left + middle + right + 4);
        writeln!(f, "Model: {:?}", self.name)?;
        for (index, [layer, shape, count, sources]) in self.rows.iter().enumerate() {
            writeln!(
                f,
                "{}",
                format!("{layer:left$}  {shape:middle$}  {count:>right$}  {sources}").trim_end()
            )?;
            if index == 0 {
                writeln!(f, "{rule}")?;
            }
        }
        let [total, trainable, others] =
            [self.total, self.trainable, self.total - self.trainable].map(grouped);
        write!(
            f,
            "{rule}\nTotal params: {total}\nTrainable params: {trainable}\nNon-trainable params: {others}"
        )
    }
}
