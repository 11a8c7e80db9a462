//! What a restore op reads, before any checkpoint is opened.

use std::ops::Range;

use crate::engine::error::error;
use crate::{Result, SliceItem};

/// An entry of a checkpoint, or a part of one.
pub(crate) struct Stored {
    pub(super) key: String,
    /// The shape of the whole, and the range of each axis that the part has.
    pub(super) part: Option<(Vec<usize>, Vec<Range<usize>>)>,
}

impl Stored {
    /// `part` is empty, or is like `4 2 0,2:-`: the whole shape, and a start and a length or a dash
    /// for each axis.
    pub(super) fn new(key: String, part: &str) -> Result<Self> {
        let parse = || {
            let (dims, extents) = part.rsplit_once(' ')?;
            let dims: Vec<usize> =
                dims.split(' ').map(|size| size.parse().ok()).collect::<Option<_>>()?;
            let range = |(extent, &size): (&str, &usize)| match extent.split_once(',') {
                None => (extent == "-").then_some(0..size),
                Some((start, len)) => {
                    let start: usize = start.parse().ok()?;
                    Some(start..start.checked_add(len.parse().ok()?).filter(|&end| end <= size)?)
                }
            };
            let ranges = extents.split(':').zip(&dims).map(range).collect::<Option<_>>()?;
            Some((dims, ranges))
        };
        let malformed = || error!(Damaged, "{part:?} does not describe a slice");
        Ok(Self {
            key,
            part: (!part.is_empty()).then(|| parse().ok_or_else(malformed)).transpose()?,
        })
    }

    pub(super) fn slice(&self) -> Option<Vec<SliceItem>> {
        self.part.as_ref().map(|(_, ranges)| ranges.iter().cloned().map(SliceItem::from).collect())
    }
}
