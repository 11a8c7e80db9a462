//! Matching variables with the entries of a file, and assigning all of them or none.

use std::collections::{BTreeSet, HashMap};

use crate::distribute::localized;
use crate::engine::error::{bail, some_of};
use crate::{Result, Tensor, Variable};

/// What follows a variable's path in its key in a checkpoint.
pub(crate) const VALUE_SUFFIX: &str = "/.ATTRIBUTES/VARIABLE_VALUE";

/// What a partial restore did and did not match.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The paths of the variables that were given values.
    pub restored: Vec<String>,
    /// The paths of the variables that the file lacks, which keep their values.
    pub missing: Vec<String>,
    /// The file's keys that no variable took.
    pub unused: Vec<String>,
}

/// Values that have been found to fit their variables.
#[derive(Default)]
pub(crate) struct Assignments(Vec<(Variable, Tensor)>);

impl Assignments {
    pub(crate) fn add(&mut self, variable: &Variable, value: Tensor, key: &str) -> Result<()> {
        variable
            .check_storable(&value)
            .map_err(|error| error.within(format_args!("the entry {key:?}")))?;
        self.0.push((variable.clone(), localized(variable, value)));
        Ok(())
    }

    pub(crate) fn commit(self) -> Result<()> {
        Variable::store_together(&self.0)
    }
}

/// A variable with its path, and its key if the file has it.
type Match<'a> = (String, &'a Variable, Option<String>);

/// Restores each of `variables` by its path, which formats spell in several ways. A variable whose
/// path is not among the `keys` is looked up by its name.
pub(crate) fn by_name(
    variables: &[(String, Variable)],
    keys: BTreeSet<&str>,
    read: &dyn Fn(&str) -> Result<Tensor>,
    is_strict: bool,
) -> Result<RestoreReport> {
    let (mut matches, mut takers) = (Vec::new(), HashMap::new());
    for (path, variable) in variables {
        let name = variable.name();
        let spellings = [
            path,
            &path.replace('/', "."),
            &format!("{path}{VALUE_SUFFIX}"),
            name,
            name.trim_end_matches(":0"),
        ]
        .map(str::to_owned);
        let key = spellings.into_iter().find(|key| keys.contains(&**key));
        if let Some((key, other)) =
            key.as_ref().and_then(|key| Some((key, takers.insert(key.clone(), path)?)))
        {
            bail!(InvalidArgument, "the entry {key:?} could be for {other:?} or for {path:?}");
        }
        matches.push((path.clone(), variable, key));
    }
    assign(matches, keys, read, is_strict)
}

/// Assigns every match or none. If it `is_strict`, a variable that has no key is an error.
pub(crate) fn assign(
    matches: Vec<Match>,
    mut keys: BTreeSet<&str>,
    read: &dyn Fn(&str) -> Result<Tensor>,
    is_strict: bool,
) -> Result<RestoreReport> {
    let mut report = RestoreReport::default();
    for (path, _, key) in matches.iter().filter(|(_, own, key)| key.is_some() || !own.is_optional())
    {
        key.iter().for_each(|key| _ = keys.remove(&**key));
        if key.is_some() { &mut report.restored } else { &mut report.missing }.push(path.clone());
    }
    report.unused = keys.into_iter().map(str::to_owned).collect();
    if is_strict && !report.missing.is_empty() {
        let [missing, unused] = [&report.missing, &report.unused]
            .map(|paths| some_of(paths.iter().map(String::as_str)));
        let hint = format!("; the entries that match no variable are {unused}");
        let hint = if report.unused.is_empty() { "" } else { &hint };
        bail!(NotFound, "there is no value for {missing}{hint}");
    }
    let mut assignments = Assignments::default();
    for (path, variable, key) in &matches {
        if let Some(value) = key.as_deref().map(read).transpose()?.or_else(|| variable.fallback()) {
            assignments.add(variable, value, key.as_ref().unwrap_or(path))?;
        }
    }
    assignments.commit().map(|()| report)
}
