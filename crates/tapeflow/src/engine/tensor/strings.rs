//! String tensors.
//!
//! An element is a `u32` code into a dictionary of distinct strings, where 0 is the empty string.
//! Once an op's inputs share a dictionary, the kernels that move, zero and compare numbers do the
//! same for strings.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Shape, Value};
use crate::engine::error::error;
use crate::{DType, Result, Tensor, TensorSpec};

/// The strings for codes 1 and up.
pub(super) type Dictionary = Arc<Vec<Box<[u8]>>>;

#[derive(Default)]
struct Encoder<'a> {
    codes: HashMap<&'a [u8], u32>,
    strings: Vec<Box<[u8]>>,
}

impl<'a> Encoder<'a> {
    /// A tensor of codes that has no dictionary yet.
    fn encode(
        &mut self,
        mut strings: impl Iterator<Item = &'a [u8]>,
        shape: Shape,
    ) -> Result<Tensor> {
        Tensor::build_as(&TensorSpec::of(DType::String, shape), |codes: &mut [u32]| {
            for (code, string) in codes.iter_mut().zip(&mut strings) {
                *code = self.code(string)?;
            }
            Ok(())
        })
    }

    fn code(&mut self, string: &'a [u8]) -> Result<u32> {
        if string.is_empty() {
            return Ok(0);
        }
        let next = u32::try_from(self.strings.len() + 1);
        let next =
            next.map_err(|_| error!(TooLarge, "a tensor holds under 2³² distinct strings"))?;
        Ok(*self.codes.entry(string).or_insert_with(|| {
            self.strings.push(string.into());
            next
        }))
    }
}

pub(super) fn pack<'a>(strings: impl Iterator<Item = &'a [u8]>, shape: Shape) -> Result<Tensor> {
    let mut encoder = Encoder::default();
    let codes = encoder.encode(strings, shape)?;
    Ok(codes.with_dictionary(&Arc::new(encoder.strings)))
}

/// Recodes the string tensors among `inputs` to share one dictionary, calls `run`, and gives that
/// dictionary to the string outputs.
pub(crate) fn with_shared_codes<R: AsMut<[Tensor]>>(
    inputs: &mut [Tensor],
    run: impl FnOnce(&mut [Tensor]) -> Result<R>,
) -> Result<R> {
    let mut dictionaries = inputs.iter().filter_map(Tensor::dictionary);
    let Some(mut shared) = dictionaries.next().cloned() else { return run(inputs) };
    if !dictionaries.all(|other| Arc::ptr_eq(other, &shared)) {
        let mut encoder = Encoder::default();
        let mut recoded = Vec::new();
        for input in inputs.iter().filter(|input| input.dictionary().is_some()) {
            recoded.push(encoder.encode(input.strings()?, input.shape()?.clone())?);
        }
        shared = Arc::new(encoder.strings);
        for (input, codes) in
            inputs.iter_mut().filter(|input| input.dictionary().is_some()).zip(recoded)
        {
            *input = codes.with_dictionary(&shared);
        }
    }
    let mut outputs = run(inputs)?;
    for output in outputs.as_mut() {
        *output = output.with_dictionary(&shared);
    }
    Ok(outputs)
}

impl Tensor {
    pub(super) fn dictionary(&self) -> Option<&Dictionary> {
        match &self.inner.value {
            Value::Dense(_, dictionary) => dictionary.as_ref(),
            _ => None,
        }
    }

    /// Gives bare codes their dictionary, and leaves any other tensor as it is.
    fn with_dictionary(&self, dictionary: &Dictionary) -> Self {
        match &self.inner.value {
            Value::Dense(codes, None) if self.dtype() == DType::String => Self::new(
                self.inner.spec.clone(),
                Value::Dense(codes.clone(), Some(dictionary.clone())),
            ),
            _ => self.clone(),
        }
    }

    /// The elements of a string tensor.
    pub(super) fn strings(&self) -> Result<impl Iterator<Item = &[u8]>> {
        let codes = self.values::<u32>()?;
        Ok(codes.iter().map(|&code| self.decode(code)))
    }

    pub(super) fn decode(&self, code: u32) -> &[u8] {
        match (code.checked_sub(1), self.dictionary()) {
            (Some(index), Some(dictionary)) => &dictionary[index as usize],
            _ => &[],
        }
    }
}
