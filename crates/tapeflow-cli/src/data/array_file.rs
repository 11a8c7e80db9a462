//! Files of arrays, as people save them.

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tapeflow::Tensor;
use tapeflow::io::{Format, NamedTensors};

use super::input::{Input, fits};
use crate::messages::note;

/// The format of a file of arrays, which is npz unless its extension names another.
pub(crate) fn format_of(path: &Path) -> Format {
    Some(Format::of(path)).filter(|format| *format != Format::Checkpoint).unwrap_or(Format::Npz)
}

/// Whether `folder` holds safetensors.
pub(super) fn is_sharded(folder: &Path) -> bool {
    Format::of(folder) == Format::Safetensors
}

/// A file of arrays. Only those that are used are read, so a spare one may hold anything.
pub(crate) struct ArrayFile<'a> {
    path: &'a Path,
    pub(crate) names: Vec<String>,
}

impl<'a> ArrayFile<'a> {
    pub(crate) fn open(path: &'a Path) -> Result<Self> {
        let names = RefCell::new(Vec::new());
        format_of(path).read_some(path, |name| {
            names.borrow_mut().push(name.to_owned());
            false
        })?;
        let mut names = names.into_inner();
        names.sort();
        names.dedup();
        Ok(Self { path, names })
    }

    /// The array called `name`, as it is in the file.
    pub(crate) fn read(&self, name: &str) -> Result<Tensor> {
        ensure!(self.has(name), "{:?} has no array {name:?}; it has {:?}", self.path, self.names);
        Ok(format_of(self.path).read_some(self.path, |own| own == name)?.remove(name)?)
    }

    /// A value for each of the `wanted` inputs that the file has, in the dtype and the form that it
    /// takes. What is missing, or still does not fit, is left for the model to refuse.
    pub(crate) fn inputs(&self, wanted: &[Input], labels: &[&'a str]) -> Result<NamedTensors> {
        let mut sources = Vec::new();
        for input in wanted {
            if wanted.len() == 1 && (!self.has(&input.name) || labels.contains(&&*input.name)) {
                sources.push((self.only_input(input, labels)?, input));
            } else if self.has(&input.name) {
                sources.push((&*input.name, input));
            }
        }
        let is_used = |name| labels.contains(&name) || sources.iter().any(|own| own.0 == name);
        let spare: Vec<_> = self.names.iter().filter(|name| !is_used(name.as_str())).collect();
        if !spare.is_empty() {
            note(format_args!("these arrays of {:?} are not used: {spare:?}", self.path));
        }
        let read = |&(name, input): &(&str, &Input)| {
            Ok((input.name.clone(), input.fitted(self.read(name)?)?))
        };
        sources.iter().map(read).collect()
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// The array for a model's only `input`, which may have any name if there is no doubt. It may
    /// be the labels, as for an autoencoder.
    fn only_input(&self, wanted: &Input, taken: &[&'a str]) -> Result<&str> {
        let input = &*wanted.name;
        let labels = taken.iter().find(|own| **own == input).or(taken.first()).copied();
        let names = self.names.iter().map(String::as_str);
        let others: Vec<_> = names.filter(|name| !taken.contains(name)).collect();
        if let ([only], false) = (&others[..], labels == Some(input)) {
            return Ok(only);
        }
        let fits = |name: &&&str| self.read(name).is_ok_and(|array| fits(array, wanted));
        match (&others.iter().filter(fits).collect::<Vec<_>>()[..], labels) {
            ([only], _) if others.len() == 1 || labels != Some(input) => Ok(only),
            (_, Some(labels)) if labels == input || others.is_empty() && fits(&&labels) => {
                Ok(labels)
            }
            _ if others.is_empty() => bail!("{:?} has no array for the input {input:?}", self.path),
            _ => {
                let given: Vec<_> = others.iter().map(|name| format!("{name:?}")).collect();
                bail!("the model takes {input:?}, but is given {}", given.join(", "))
            }
        }
    }
}
