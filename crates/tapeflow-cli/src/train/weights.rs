//! Which of a model's variables are trained, and which must stay as they are.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use glob::Pattern;
use tapeflow::distribute::Strategy;
use tapeflow::saved_model::SavedModel;
use tapeflow::{self as tf, Module, Tensor, Variable, keras};

use crate::checksum::checksum;
use crate::model::Model;

#[derive(Clone)]
pub(super) struct Weight {
    pub(super) key: String,
    /// What messages call it: its name if that tells it from the others, or else its key.
    pub(super) label: String,
    pub(super) variable: Variable,
}

impl Weight {
    fn all_of(model: &impl Module) -> Vec<Self> {
        let name = |variable: &Variable| variable.name().trim_end_matches(":0").to_owned();
        let variables = model.named_variables();
        // TensorFlow calls every unnamed variable `Variable`, so that name tells none apart.
        let mut uses = HashMap::from([("Variable".to_owned(), 1)]);
        variables.iter().for_each(|(_, variable)| *uses.entry(name(variable)).or_insert(0) += 1);
        let weight = |(key, variable): (String, Variable)| {
            let label = Some(name(&variable)).filter(|name| uses[name] == 1).unwrap_or(key.clone());
            Self { key, label, variable }
        };
        variables.into_iter().map(weight).collect()
    }

    fn matches(&self, pattern: &Pattern) -> bool {
        let name = self.variable.name();
        [&self.key, name, name.trim_end_matches(":0")].iter().any(|text| pattern.matches(text))
    }

    fn is_finite(&self) -> Result<bool> {
        if !self.variable.dtype().is_floating() || !self.variable.is_initialized() {
            return Ok(true);
        }
        Ok(tf::reduce_all(tf::math::is_finite(&self.variable), ..).scalar()?)
    }
}

pub(super) struct Weights {
    pub(super) trained: Vec<Weight>,
    pub(super) frozen_in_keras: usize,
    /// The trainable variables that `--freeze` names.
    pub(super) left_out: Fixed,
    /// The float variables that `--freeze` names and that are not trainable.
    pub(super) frozen_statistics: Fixed,
}

impl Weights {
    pub(super) fn choose(model: &SavedModel, freeze: &[Pattern]) -> Result<Self> {
        let (mut all, frozen) = (Weight::all_of(model), model.frozen_variables());
        for pattern in freeze {
            ensure!(
                all.iter().any(|weight| weight.matches(pattern)),
                "--freeze {:?} matches no variable; `tapeflow show` lists them",
                pattern.as_str()
            );
        }
        all.retain(|weight| !frozen.contains(&weight.variable));
        let is_named = |weight: &Weight| freeze.iter().any(|pattern| weight.matches(pattern));
        let (trainable, state): (Vec<_>, Vec<_>) = all.into_iter().partition(|weight| {
            weight.variable.trainable() && weight.variable.dtype().is_differentiable()
        });
        let (left_out, trained): (Vec<_>, Vec<_>) = trainable.into_iter().partition(is_named);
        ensure!(
            !trained.is_empty(),
            "no variable is left to train{}",
            if frozen.is_empty() { "" } else { "; the layers frozen in Keras stay so" }
        );

        for weight in &trained {
            ensure!(weight.is_finite()?, "the model's weight {:?} is not finite", weight.label);
        }
        let is_statistic = |weight: &&Weight| weight.variable.dtype().is_floating();
        Ok(Self {
            trained,
            frozen_in_keras: frozen.len(),
            left_out: Fixed::of(&left_out),
            frozen_statistics: Fixed::of(
                state.iter().filter(is_statistic).filter(|own| is_named(own)),
            ),
        })
    }

    pub(super) fn trained_variables(&self) -> Vec<Variable> {
        self.trained.iter().map(|weight| weight.variable.clone()).collect()
    }

    /// Tells this choice of variables from any other.
    pub(super) fn fingerprint(&self) -> String {
        let keys: Vec<_> = self.trained.iter().map(|weight| &*weight.key).collect();
        let checksum = crc32c::crc32c(keys.join("\n").as_bytes());
        format!("--freeze of {} weights, with checksum {checksum:08x}", self.left_out.0.len())
    }
}

/// Tells a model's weights from any others.
pub(super) fn checksum_of(model: Model) -> Result<String> {
    let weights = model.weights().into_iter().filter(|(_, weight)| weight.is_initialized());
    Ok(format!(
        "a model with weights of checksum {:08x}",
        checksum(0, weights.map(|own| own.1.value()))?
    ))
}

/// Thaws and then freezes the layers and the variables that match. The result tells this choice
/// from any other.
pub(super) fn freeze_layers(
    model: &keras::Model,
    freeze: &[Pattern],
    thaw: &[Pattern],
) -> Result<String> {
    let all = Weight::all_of(model);
    for (option, patterns, is_trained) in [("--unfreeze", thaw, true), ("--freeze", freeze, false)]
    {
        for pattern in patterns {
            let layers = model.layers().filter(|own| pattern.matches(own.0)).map(|own| own.1);
            let variables =
                all.iter().filter(|own| own.matches(pattern)).map(|own| &own.variable as _);
            let count =
                layers.chain(variables).inspect(|own| own.set_trainable(is_trained)).count();
            ensure!(
                count > 0,
                "{option} {:?} matches no layer or variable; `tapeflow show` lists them",
                pattern.as_str()
            );
        }
    }
    let trained: Vec<_> = all.iter().filter(|own| own.variable.trainable()).collect();
    ensure!(!trained.is_empty(), "no variable is left to train; --unfreeze thaws a frozen layer");
    for weight in &trained {
        ensure!(weight.is_finite()?, "the model's weight {:?} is not finite", weight.label);
    }
    let keys: Vec<_> = trained.iter().map(|weight| &*weight.key).collect();
    Ok(format!(
        "--freeze that leaves {} weights, with checksum {:08x}",
        keys.len(),
        crc32c::crc32c(keys.join("\n").as_bytes())
    ))
}

/// Variables that should not change, with their first values.
pub(super) struct Fixed(Vec<(Weight, Tensor)>);

impl Fixed {
    fn of<'a>(weights: impl IntoIterator<Item = &'a Weight>) -> Self {
        let initialized = weights.into_iter().filter(|weight| weight.variable.is_initialized());
        Self(initialized.map(|weight| (weight.clone(), weight.variable.value())).collect())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The label of the first variable that has changed all the same.
    pub(super) fn first_changed(&self) -> tf::Result<Option<&str>> {
        for (weight, first) in &self.0 {
            if tf::reduce_any(tf::not_equal(&weight.variable, first), ..).scalar()? {
                return Ok(Some(&weight.label));
            }
        }
        Ok(None)
    }
}

/// Some variables, with the values that they once had.
pub(super) struct Snapshot(Vec<(Variable, Tensor)>);

impl Snapshot {
    pub(super) fn of(variables: impl IntoIterator<Item = Variable>) -> Self {
        let initialized = variables.into_iter().filter(Variable::is_initialized);
        Self(initialized.map(|variable| (variable.clone(), variable.value())).collect())
    }

    pub(super) fn restore(&self) -> tf::Result<()> {
        let undo = || self.0.iter().try_for_each(|(variable, value)| variable.assign(value));
        Strategy::current().alone(undo)
    }
}
