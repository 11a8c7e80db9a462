//! Running one formula of a transaction.

use smallvec::SmallVec;

use super::split::Split;
use crate::engine::device::submitting_after;
use crate::engine::graph::passes::{OptLevel, specialize};
use crate::engine::graph::{Body, LruCache};
use crate::{Result, Tensor, TensorSpec, Variable};

/// A body whose results are the new values of its first parameters.
pub(super) struct Branch {
    body: Body,
    /// `None` where the context asks for the ops as they were traced.
    compiled: LruCache<(Vec<TensorSpec>, OptLevel), Option<Split>>,
}

impl Branch {
    pub(super) fn new(body: Body) -> Self {
        Self { body, compiled: LruCache::default() }
    }

    pub(super) fn body(&self) -> &Body {
        &self.body
    }

    /// Changes the first `inputs`, which are the values of `variables`, or else fails and changes
    /// none.
    pub(super) fn run(&self, variables: &[Variable], inputs: &mut [Tensor]) -> Result<()> {
        let level = OptLevel::now(false);
        let specs = || inputs.iter().map(Tensor::spec_unchecked);
        let found = self.compiled.find(|own| own.1 == level && own.0.iter().eq(specs()));
        let compiled = found.map(Ok).unwrap_or_else(|| {
            let key = (specs().cloned().collect(), level);
            self.compiled.get(&key, || self.compile(&key.0, level))
        })?;
        submitting_after(|| {
            if let Some(split) = &*compiled
                && run_in_place(split, variables, inputs)?
            {
                return Ok(());
            }
            let results = self.body.execute(inputs.to_vec())?;
            let stored = variables.iter().zip(&results).map(|(x, value)| storable(x, value));
            inputs[..variables.len()].clone_from_slice(&stored.collect::<Result<Vec<_>>>()?);
            Ok(())
        })
    }

    fn compile(&self, specs: &[TensorSpec], level: OptLevel) -> Result<Option<Split>> {
        for (parameter, spec) in self.body.parameters.iter().zip(specs) {
            parameter.spec()?.check_fit(spec, "an operand")?;
        }
        let may_fuse = matches!(level, OptLevel::Cpu { .. } | OptLevel::Gpu { .. });
        Ok(may_fuse.then(|| Split::new(&specialize(&self.body, specs), level)))
    }
}

/// `value`, as `variable` can hold it.
fn storable(variable: &Variable, value: &Tensor) -> Result<Tensor> {
    variable.check_fit(value.spec()?, "the new value of the variable")?;
    match value.as_sparse() {
        Some(_) => value.dense_on(variable.device()),
        None => Ok(value.clone()),
    }
}

/// Returns false, with no value changed, if a device cannot overwrite its part.
fn run_in_place(split: &Split, variables: &[Variable], inputs: &mut [Tensor]) -> Result<bool> {
    let arguments = split.arguments.iter().map(|&index| inputs[index].clone()).collect();
    let prepared = split.first.execute(arguments)?;
    let mut replacements = SmallVec::<[_; 4]>::new();
    for &(index, value) in &split.replacements {
        replacements.push((index, storable(&variables[index], &prepared[value])?));
    }
    let mut writes = Vec::with_capacity(split.chains.len());
    for chain in &split.chains {
        let Some(write) = chain.prepare(inputs, &prepared)? else { return Ok(false) };
        writes.push(write);
    }

    // Whatever can run out of memory or of time has been done.
    for (chain, write) in split.chains.iter().zip(writes) {
        chain.write(write, inputs, &prepared)?;
    }
    replacements.into_iter().for_each(|(index, value)| inputs[index] = value);
    Ok(true)
}
