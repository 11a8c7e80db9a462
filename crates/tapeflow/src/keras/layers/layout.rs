//! Where a layer's channels are.

use crate::engine::tensor::resolve_axis;
use crate::keras::config::options::Options;
use crate::{Result, Tensor, transpose};

/// The option `data_format`. Our ops take the channels last.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Layout {
    /// The axis of the channels, if they are not last.
    channels: Option<usize>,
}

impl Layout {
    pub(super) fn of(options: &Options) -> Result<Self> {
        let formats = [("channels_last", None), ("channels_first", Some(1))];
        Ok(Self { channels: options.choice("data_format", &formats)? })
    }

    /// The layout of a tensor of `rank` whose channels are on `axis`.
    pub(super) fn with_channels_on(axis: usize, rank: usize) -> Self {
        Self { channels: Some(axis).filter(|axis| axis + 1 != rank) }
    }

    /// The same, behind one more axis.
    pub(super) fn in_sequences(self) -> Self {
        Self { channels: self.channels.map(|axis| axis + 1) }
    }

    pub(super) fn channel_axis(self) -> i64 {
        self.channels.map_or(-1, |axis| axis as i64)
    }

    pub(super) fn to_last(self, x: Tensor) -> Result<Tensor> {
        self.channels.map_or(Ok(x.clone()), |axis| move_axis(x, axis as i64, -1))
    }

    pub(super) fn back(self, x: Tensor) -> Result<Tensor> {
        self.channels.map_or(Ok(x.clone()), |axis| move_axis(x, -1, axis as i64))
    }

    /// Applies `op`, which takes and gives the channels last.
    pub(super) fn around(
        self,
        x: Tensor,
        op: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        self.back(op(self.to_last(x)?)?)
    }
}

pub(super) fn move_axis(x: Tensor, from: i64, to: i64) -> Result<Tensor> {
    let rank = x.rank()?;
    let mut order: Vec<_> = (0..rank).collect();
    let axis = order.remove(resolve_axis(from, rank)?);
    order.insert(resolve_axis(to, rank)?, axis);
    Ok(transpose(x, order))
}

/// The shape in which a weight that has the `sizes` of some `axes` broadcasts over `rank` axes.
pub(super) fn spread_over(axes: &[usize], sizes: &[usize], rank: usize) -> Vec<usize> {
    let size = |axis| axes.iter().position(|&own| own == axis).map_or(1, |at| sizes[at]);
    (0..rank).map(size).collect()
}
