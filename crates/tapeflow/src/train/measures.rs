//! The numbers that a run reports.

use std::fmt;

use crate::Result;
use crate::engine::error::{error, some_of};

/// Named numbers: `loss`, then each metric, and after validation the same with `val_` in front.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Measures(Vec<(String, f64)>);

impl Measures {
    /// The measure called `name`. The error lists those that there are.
    pub fn get(&self, name: &str) -> Result<f64> {
        self.iter().find(|(own, _)| *own == name).map(|(_, value)| value).ok_or_else(|| {
            let names = some_of(self.iter().map(|(name, _)| name));
            error!(NotFound, "nothing called {name:?} is measured; the measures are {names}")
        })
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    pub(super) fn set(&mut self, name: &str, value: f64) {
        match self.0.iter_mut().find(|(own, _)| own == name) {
            Some((_, own)) => *own = value,
            None => self.0.push((name.to_owned(), value)),
        }
    }
}

impl fmt::Display for Measures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(index, (name, value))| {
            let comma = if index > 0 { ", " } else { "" };
            match value.abs() {
                0.0 | 1e-3..1e6 => write!(f, "{comma}{name} {value:.4}"),
                _ => write!(f, "{comma}{name} {value:.3e}"),
            }
        })
    }
}

/// The measures of each epoch that has ended, those before a checkpoint included.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct History(pub(super) Vec<Measures>);

impl History {
    /// The measure called `name`, for each epoch. It is NaN where an epoch lacks it.
    pub fn get(&self, name: &str) -> Result<Vec<f64>> {
        let values = || self.0.iter().map(|epoch| epoch.get(name));
        match values().next_back() {
            Some(Err(error)) if values().all(|value| value.is_err()) => Err(error),
            _ => Ok(values().map(|value| value.unwrap_or(f64::NAN)).collect()),
        }
    }

    /// All measures of each epoch.
    pub fn epochs(&self) -> &[Measures] {
        &self.0
    }
}

/// What the names of validation's measures start with.
pub(super) const VALIDATION: &str = "val_";
