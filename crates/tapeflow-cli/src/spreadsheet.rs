//! Outputs as CSV, with a row for each example.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use csv::{QuoteStyle, WriterBuilder};
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, DType, Tensor};

/// What the rows and the scores of some outputs stand for.
#[derive(Default)]
pub(crate) struct Legend {
    pub(crate) files: Option<Vec<String>>,
    /// An output, and the classes that it scores.
    pub(crate) classes: Option<(String, Vec<String>)>,
}

/// Some columns, and their cells row by row.
struct Block {
    titles: Vec<String>,
    cells: Cells,
}

enum Cells {
    Text(Vec<String>),
    Singles(Vec<f32>),
    Doubles(Vec<f64>),
    Signed(Vec<i64>),
    Unsigned(Vec<u64>),
}

impl Cells {
    fn of(output: &Tensor) -> Result<Self> {
        ensure!(!output.dtype().is_complex(), "a CSV file cannot hold complex numbers");
        Ok(match output.dtype() {
            DType::String => Self::Text(output.to_vec()?),
            DType::F64 => Self::Doubles(output.to_vec()?),
            DType::U64 => Self::Unsigned(output.to_vec()?),
            dtype if dtype.is_floating() => Self::Singles(tf::cast(output, DType::F32).to_vec()?),
            _ => Self::Signed(tf::cast(output, DType::I64).to_vec()?),
        })
    }

    fn get(&self, at: usize) -> Cow<'_, str> {
        match self {
            Self::Text(all) => as_text(&all[at]),
            Self::Singles(all) => format!("{:?}", all[at]).into(),
            Self::Doubles(all) => format!("{:?}", all[at]).into(),
            Self::Signed(all) => all[at].to_string().into(),
            Self::Unsigned(all) => all[at].to_string().into(),
        }
    }
}

/// `text`, behind an apostrophe if a spreadsheet would run it as a formula, or show it as another
/// number, as it would `007`.
fn as_text(text: &str) -> Cow<'_, str> {
    let is_formula =
        text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r', '\n']);
    let is_altered = text
        .parse::<f64>()
        .is_ok_and(|own| own.is_finite() && (own.to_string() != text || text.len() > 15));
    if is_formula || is_altered { format!("'{text}").into() } else { text.into() }
}

fn text_block(title: &str, cells: Vec<String>) -> Block {
    Block { titles: vec![title.to_owned()], cells: Cells::Text(cells) }
}

/// The most likely of `classes` in each row of `scores`. A lone score is that of the second.
fn likeliest(scores: &Tensor, classes: &[String]) -> Result<Option<Vec<String>>> {
    let numbers = match (scores.dims()?, classes) {
        (&[_, width], _) if width == classes.len() => tf::argmax(scores, 1),
        ([_] | [_, 1], [_, _]) if is_probable(scores)? => tf::greater(scores, 0.5),
        _ => return Ok(None),
    };
    let numbers = tf::cast(numbers, DType::I64).to_vec::<i64>()?;
    Ok(Some(numbers.into_iter().map(|class| classes[class as usize].clone()).collect()))
}

fn is_probable(scores: &Tensor) -> Result<bool> {
    Ok(tf::reduce_all(tf::equal(tf::clip_by_value(scores, 0, 1), scores), ..).scalar()?)
}

pub(crate) fn table(outputs: &NamedTensors, legend: &Legend) -> Result<Vec<u8>> {
    let mut blocks = Vec::from_iter(legend.files.clone().map(|files| text_block("file", files)));
    let mut count = legend.files.as_ref().map(Vec::len);
    for (name, output) in outputs {
        let dims = output.dims()?;
        let rows = dims.first().copied().unwrap_or(1);
        ensure!(
            rows == *count.get_or_insert(rows),
            "{name:?} has other rows than the rest; write a .npz file"
        );
        let width = dims.iter().skip(1).product();
        let mut titles: Vec<_> = match width {
            1 => vec![name.to_string()],
            _ => (0..width).map(|column| format!("{name}_{column}")).collect(),
        };
        if let Some((_, classes)) = legend.classes.as_ref().filter(|own| own.0 == *name) {
            blocks.extend(likeliest(output, classes)?.map(|cells| text_block("class", cells)));
            if dims[1..] == [classes.len()] {
                titles = classes.iter().map(|class| format!("{name}_{class}")).collect();
            }
        }
        blocks.push(Block { titles, cells: Cells::of(output)? });
    }
    let mut writer =
        WriterBuilder::new().quote_style(QuoteStyle::NonNumeric).from_writer(Vec::new());
    let titles = blocks.iter().flat_map(|block| &block.titles);
    writer.write_record(titles.map(|title| as_text(title).into_owned()))?;
    for row in 0..count.unwrap_or(0) {
        for Block { titles, cells } in &blocks {
            (0..titles.len())
                .try_for_each(|at| writer.write_field(&*cells.get(row * titles.len() + at)))?;
        }
        writer.write_record(None::<&str>)?;
    }
    let text = writer.into_inner().map_err(|error| error.into_error())?;
    // Without the mark, Excel reads the file in the local encoding.
    Ok(if text.is_ascii() { text } else { ["\u{feff}".as_bytes(), &text].concat() })
}
