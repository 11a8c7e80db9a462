//! Sparse and ragged inputs, whose rows are not those of the arrays that they are made of.
//!
//! A signature has only the parts of such an input `x`, as `x`, `x_1` and so on. They are known by
//! those names, and by holding as many rows as there are labels.

use std::collections::BTreeMap;
use std::ops::Range;

use tapeflow::{self as tf, Tensor};

pub(super) struct Composite {
    /// The parts, with their names.
    parts: Vec<(String, Tensor)>,
    /// Where each row starts, for each level from the outermost. A sparse tensor has one level.
    splits: Vec<Vec<i64>>,
    is_sparse: bool,
}

impl Composite {
    /// Takes those that have `rows` rows out of `arrays`.
    pub(super) fn take_all(arrays: &mut BTreeMap<String, Tensor>, rows: usize) -> Vec<Self> {
        let mut found = Vec::new();
        for name in arrays.keys().cloned().collect::<Vec<_>>() {
            let names =
                [name.clone()].into_iter().chain((1..).map(|place| format!("{name}_{place}")));
            let all: Vec<_> =
                names.map_while(|name| Some((name.clone(), arrays.get(&name)?.clone()))).collect();
            // The parts of a list of inputs are numbered in one run.
            let mut rest = &all[..];
            while !rest.is_empty() {
                let own = Self::sparse(rest, rows).or_else(|| Self::ragged(rest, rows));
                rest = &rest[own.as_ref().map_or(1, |own| own.parts.len())..];
                found.extend(own);
            }
            let is_part = |name: &String| found.iter().any(|own: &Self| own.has(name));
            arrays.retain(|name, _| !is_part(name));
        }
        found
    }

    fn sparse(parts: &[(String, Tensor)], rows: usize) -> Option<Self> {
        let [(_, indices), (_, values), (_, shape), ..] = parts else { return None };
        let (&[count], sizes) = (values.dims().ok()?, shape.as_slice::<i64>().ok()?) else {
            return None;
        };
        let fits = indices.dims().ok()? == [count, sizes.len()] && shape.rank().ok()? == 1;
        (fits && sizes.first() == Some(&(rows as i64))).then_some(())?;
        let order = tf::argsort(indices.slice(tf::s![.., 0]), 0, tf::Direction::Ascending);
        let mut parts = parts[..3].to_vec();
        parts[..2].iter_mut().for_each(|(_, part)| *part = tf::gather(&*part, &order, 0));
        let owners = parts[0].1.slice(tf::s![.., 0]).to_vec::<i64>().ok()?;
        let splits: Vec<_> =
            (0..=rows as i64).map(|row| owners.partition_point(|&own| own < row) as i64).collect();
        let is_whole = [splits[0], splits[rows]] == [0, count as i64];
        is_whole.then(|| Self { parts, splits: vec![splits], is_sparse: true })
    }

    fn ragged(parts: &[(String, Tensor)], mut rows: usize) -> Option<Self> {
        let (values, mut splits) = (*parts.first()?.1.dims().ok()?.first()?, Vec::new());
        for (_, part) in &parts[1..] {
            let own = tf::cast(part, tf::DType::I64).to_vec::<i64>().unwrap_or_default();
            let is_level = part.dtype().is_integer() && part.dims().ok()? == [rows + 1];
            if !(is_level && own[0] == 0 && own.is_sorted()) {
                break;
            }
            rows = own[rows] as usize;
            splits.push(own);
        }
        let parts = parts[..=splits.len()].to_vec();
        (!splits.is_empty() && rows == values).then_some(Self { parts, splits, is_sparse: false })
    }

    pub(super) fn has(&self, part: &str) -> bool {
        self.parts.iter().any(|(name, _)| name == part)
    }

    /// Whether all the values of each row are sound.
    pub(super) fn sound_rows(&self, is_sound: fn(&Tensor) -> Tensor) -> tf::Result<Tensor> {
        let values = &self.parts[usize::from(self.is_sparse)].1;
        let inner: Vec<_> = (1..values.rank()?).collect();
        let flags = tf::reduce_all(is_sound(values), inner).to_vec::<bool>()?;
        let start = |row| self.splits.iter().fold(row, |place, splits| splits[place] as usize);
        let rows = (1..self.splits[0].len())
            .map(|end| !flags[start(end - 1)..start(end)].contains(&false));
        Ok(tf::constant(rows.collect::<Vec<_>>()))
    }

    /// The parts of the tensor that has only these `rows`.
    pub(super) fn gather(&self, rows: &[i64]) -> Vec<(String, Tensor)> {
        let (mut kept, mut lengths) = (rows.to_vec(), Vec::<Vec<i64>>::new());
        for splits in &self.splits {
            let ranges: Vec<Range<i64>> =
                kept.iter().map(|&row| splits[row as usize]..splits[row as usize + 1]).collect();
            lengths.push(ranges.iter().map(|range| range.end - range.start).collect());
            kept = ranges.into_iter().flatten().collect();
        }
        let part = |place: usize| &self.parts[place].1;
        let (first, count) = (tf::gather(part(0), kept.clone(), 0), rows.len() as i64);
        let parts = if self.is_sparse {
            let owners = tf::repeat(tf::range(0i64, count, 1), lengths.remove(0), 0);
            let indices = first.with_slice(tf::s![.., 0], owners);
            vec![
                indices,
                tf::gather(part(1), kept, 0),
                part(2).clone().with_slice(tf::s![0], count),
            ]
        } else {
            let splits = |(place, lengths): (usize, Vec<i64>)| {
                tf::cast(tf::cumsum([vec![0], lengths].concat(), 0), part(place + 1).dtype())
            };
            [first].into_iter().chain(lengths.into_iter().enumerate().map(splits)).collect()
        };
        self.parts.iter().map(|(name, _)| name.clone()).zip(parts).collect()
    }
}
