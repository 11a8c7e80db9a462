//! Examples from a file of arrays, which are held in memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tapeflow::distribute::Strategy;
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, Tensor};

use super::array_file::ArrayFile;
use super::composite::Composite;
use super::input::place_of_false;
use super::source::{Column, Examples, Request, Source};
use crate::checksum::checksum;

struct Arrays {
    len: usize,
    /// The inputs that have rows, as the file has them.
    inputs: NamedTensors,
    dense: BTreeMap<String, Tensor>,
    composites: Vec<Composite>,
    /// The inputs that are scalars, and so the same for every batch.
    settings: NamedTensors,
}

pub(super) fn open(path: &Path, request: &Request) -> Result<Examples> {
    let file = ArrayFile::open(path)?;
    let columns = request.columns.iter().map(|name| file.read(name));
    let mut columns = columns.collect::<Result<Vec<_>>>().context("--labels")?;
    let (settings, inputs): (Vec<_>, Vec<_>) = (file.inputs(request.inputs, request.columns)?)
        .into_iter()
        .partition(|(_, array)| matches!(array.dims(), Ok([])));
    let (_, first) = inputs.first().with_context(|| format!("{path:?} holds no examples"))?;
    for column in &mut columns {
        // Labels that were saved as one row.
        if let &[1, count] = column.dims()?
            && count > 1
            && first.dims()?[0] == count
        {
            *column = tf::reshape(&*column, [count]);
        }
    }
    let rows_of = |array: &Tensor| array.dims().map(|dims| dims.first().copied().unwrap_or(0));
    let len = rows_of(columns.first().unwrap_or(first))?;
    ensure!(len > 0, "{path:?} holds no examples");
    let mut dense: BTreeMap<_, _> = inputs.iter().cloned().collect();
    let composites = Composite::take_all(&mut dense, len);
    let what = if columns.is_empty() { "examples" } else { "labels" };
    let named = dense.iter().map(|(name, array)| (&**name, array));
    for (name, array) in named.chain(request.columns.iter().copied().zip(&columns)) {
        let rows = rows_of(array)?;
        ensure!(rows == len, "{path:?} has {len} {what}, but {rows} rows of {name:?}");
    }
    let is_alone = Strategy::current().size() == 1;
    ensure!(is_alone || composites.is_empty(), "ranks cannot share a sparse or a ragged input");
    let (inputs, settings) = (inputs.into_iter().collect(), settings.into_iter().collect());
    Ok(Examples {
        source: Arc::new(Arrays { len, inputs, dense, composites, settings }),
        columns: columns.into_iter().map(Column::of).collect::<Result<_>>()?,
    })
}

impl Source for Arrays {
    fn len(&self) -> usize {
        self.len
    }

    fn inputs(&self, rows: &[usize]) -> Result<NamedTensors> {
        let rows: Vec<_> = rows.iter().map(|&row| row as i64).collect();
        let dense =
            self.dense.iter().map(|(name, own)| (name.clone(), tf::gather(own, &rows[..], 0)));
        let parts = self.composites.iter().flat_map(|own| own.gather(&rows));
        Ok(dense.chain(parts).chain(self.settings.clone()).collect())
    }

    fn place(&self, row: usize) -> String {
        format!("row {row}")
    }

    fn place_of_false(&self, condition: &Tensor) -> Result<Option<String>> {
        place_of_false(condition)
    }

    fn has_rows_of(&self, name: &str) -> bool {
        self.dense.contains_key(name)
    }

    fn checksum(&self) -> Result<u32> {
        let arrays = self.inputs.iter().chain(self.settings.iter());
        Ok(checksum(0, arrays.map(|(_, array)| array.clone()))?)
    }

    fn is_slow(&self) -> bool {
        false
    }

    fn flaw(&self, is_sound: fn(&Tensor) -> Tensor) -> Result<Option<(String, String)>> {
        let arrays = self.inputs.iter().chain(self.settings.iter());
        for (name, array) in arrays.filter(|(_, array)| array.dtype().is_differentiable()) {
            let flags = match self.composites.iter().find(|own| own.has(name)) {
                Some(composite) => composite.sound_rows(is_sound)?,
                None => is_sound(array),
            };
            if let Some(place) = place_of_false(&flags)? {
                return Ok(Some((name.to_owned(), place)));
            }
        }
        Ok(None)
    }
}
