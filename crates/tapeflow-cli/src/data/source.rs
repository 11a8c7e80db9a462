//! What each way of keeping examples provides.

use std::sync::Arc;

use anyhow::Result;
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, DType, Tensor};

use super::input::Input;

/// What a folder calls the classes of its images.
pub(crate) const CLASS: &str = "class";

pub(super) struct Request<'a> {
    pub(super) inputs: &'a [Input],
    /// The names of the labels and the weights.
    pub(super) columns: &'a [&'a str],
    pub(super) image_size: [usize; 2],
    /// The columns for the only input. Unless they are required, a table may have none of them.
    pub(super) features: Vec<String>,
    pub(super) are_required: bool,
}

pub(crate) struct Examples {
    pub(crate) source: Arc<dyn Source>,
    /// Those that were asked for, in order. They are small beside the inputs, and stay in memory.
    pub(crate) columns: Vec<Column>,
}

/// The inputs of some examples, of which any can be read.
pub(crate) trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// The inputs of these `rows`, as one batch.
    fn inputs(&self, rows: &[usize]) -> Result<NamedTensors>;

    /// Where a row is, as words to follow "in".
    fn place(&self, row: usize) -> String;

    /// Where `condition`, which has these rows, is false, as words to follow a noun.
    fn place_of_false(&self, condition: &Tensor) -> Result<Option<String>> {
        let inner: Vec<_> = (1..condition.rank()?).collect();
        let row =
            tf::reduce_all(condition, inner).to_vec::<bool>()?.iter().position(|holds| !holds);
        Ok(row.map(|row| format!(" in {}", self.place(row))))
    }

    /// Whether the input called `name` has a row for each example.
    fn has_rows_of(&self, _name: &str) -> bool {
        true
    }

    /// Tells these examples from others, and from the same in another order.
    fn checksum(&self) -> Result<u32>;

    /// Whether reading takes long enough to be done ahead, on other threads.
    fn is_slow(&self) -> bool {
        true
    }

    /// The names of the columns that the only input takes, if it takes some of a table.
    fn column_names(&self) -> Option<Vec<String>> {
        None
    }

    /// The name of each row's file, if each has one.
    fn files(&self) -> Result<Option<Vec<String>>> {
        Ok(None)
    }

    /// The first input that has floats which are not sound, and words for where they are.
    fn flaw(&self, is_sound: fn(&Tensor) -> Tensor) -> Result<Option<(String, String)>> {
        const RUN: usize = 64;
        for start in (0..self.len()).step_by(RUN) {
            let rows: Vec<_> = (start..self.len().min(start + RUN)).collect();
            for (name, array) in self.inputs(&rows)? {
                if array.dtype().is_differentiable() {
                    let flags = tf::reshape(is_sound(&array), [rows.len() as i64, -1]);
                    let flags = tf::reduce_all(flags, 1).to_vec::<bool>()?;
                    if let Some(row) = flags.iter().position(|is_sound| !is_sound) {
                        return Ok(Some((name, format!(" in {}", self.place(start + row)))));
                    }
                }
            }
        }
        Ok(None)
    }
}

/// A value for each example.
pub(crate) struct Column {
    pub(crate) values: Tensor,
    /// If it holds text, the distinct texts in order. The values then count among those.
    pub(crate) names: Option<Vec<String>>,
}

impl Column {
    /// A byte for each row is enough for most, and there may be millions of rows.
    pub(super) fn of_classes(classes: Vec<i32>, names: Vec<String>) -> Self {
        let bytes = classes.iter().map(|&own| u8::try_from(own)).collect::<Result<Vec<_>, _>>();
        Self {
            values: bytes.map_or_else(|_| tf::constant(classes), tf::constant),
            names: Some(names),
        }
    }

    pub(super) fn of(values: Tensor) -> Result<Self> {
        if values.dtype() != DType::String {
            return Ok(Self { values, names: None });
        }
        let texts = values.to_vec::<String>()?;
        let mut names = Names::default();
        texts.iter().for_each(|text| names.push(text));
        let column = names.sorted();
        Ok(Self { values: tf::reshape(column.values, values.dims()?), ..column })
    }
}

/// A column of text, which keeps each distinct text once.
#[derive(Default)]
pub(super) struct Names {
    numbers: std::collections::BTreeMap<String, i32>,
    rows: Vec<i32>,
}

impl Names {
    pub(super) fn push(&mut self, text: &str) {
        let next = self.numbers.len() as i32;
        let known = self.numbers.get(text).copied();
        self.rows.push(known.unwrap_or_else(|| *self.numbers.entry(text.into()).or_insert(next)));
    }

    pub(super) fn sorted(mut self) -> Column {
        let mut places = vec![0; self.numbers.len()];
        (0..).zip(self.numbers.values()).for_each(|(place, &own)| places[own as usize] = place);
        self.rows.iter_mut().for_each(|own| *own = places[*own as usize]);
        Column::of_classes(self.rows, self.numbers.into_keys().collect())
    }
}

/// The place of `name` among `names`. Letter case counts only where it tells two apart.
pub(crate) fn position(names: &[String], name: &str) -> Option<usize> {
    let alike = || (0..names.len()).filter(|&at| names[at].to_lowercase() == name.to_lowercase());
    names
        .iter()
        .position(|own| own == name)
        .or_else(|| alike().next().filter(|_| alike().count() == 1))
}
