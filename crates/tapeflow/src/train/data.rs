//! What a trainer takes its batches from.

use crate::data::Batches;
use crate::{Error, Nest, Result, Tensor};

/// The rows of a batch where plain tensors are given, as in Keras.
const BATCH_SIZE: usize = 32;

/// Data that can be gone through once in each epoch.
///
/// | Data | Batches |
/// |---|---|
/// | A tensor, `(x, y)` or `(x, y, weights)` | 32 rows each, shuffled for training |
/// | [`Batches`] | Its own |
/// | A closure `\|epoch\| Ok(iterator)` | The iterator's items, each a `Result` |
///
/// Among [several ranks](crate::distribute), all have the same batches, and each takes its part of
/// the rows. If each reads batches of its own, wrap the data in [`Sharded`].
#[diagnostic::on_unimplemented(
    message = "a trainer cannot take its batches from `{Self}`",
    note = "give it `(&x, &y)`, a `&Batches`, or a closure `|epoch: usize| Ok(iterator)` that \
            starts the iterator anew for each epoch, and whose items are `tf::Result`s"
)]
pub trait Data {
    /// One batch.
    type Batch;

    /// The batches of epoch number `epoch`, from 0. In training there is a `seed`, for data that
    /// has no order of its own.
    fn batches(
        &self,
        epoch: usize,
        seed: Option<u64>,
    ) -> Result<impl Iterator<Item = Result<Self::Batch>>>;

    /// Whether each rank has batches of its own.
    #[doc(hidden)]
    fn is_sharded(&self) -> bool {
        false
    }
}

impl<F, I, B> Data for F
where
    F: Fn(usize) -> Result<I>,
    I: IntoIterator<Item = Result<B>>,
{
    type Batch = B;

    fn batches(&self, epoch: usize, _: Option<u64>) -> Result<impl Iterator<Item = Result<B>>> {
        self(epoch).map(I::into_iter)
    }
}

macro_rules! batches {
    ($($type:ty),*) => {$(
        impl<N: Nest> Data for $type {
            type Batch = N::Of<Tensor>;

            fn batches(
                &self,
                epoch: usize,
                _: Option<u64>,
            ) -> Result<impl Iterator<Item = Result<Self::Batch>>> {
                Ok(self.epoch(epoch).map(Ok))
            }
        }
    )*};
}
batches!(Batches<N>, &Batches<N>);

macro_rules! tensors {
    ($([$($part:ident),*] $type:ty),*) => {$(
        impl<$($part: Nest),*> Data for $type {
            type Batch = <Self as Nest>::Of<Tensor>;

            fn batches(
                &self,
                epoch: usize,
                seed: Option<u64>,
            ) -> Result<impl Iterator<Item = Result<Self::Batch>>> {
                // The error's line would be this one, and not the user's.
                let bare = |cause: Error| Error::new(cause.kind(), format!("{cause:#}"));
                let batches = Batches::new(self, BATCH_SIZE).map_err(bare)?;
                let batches = seed.into_iter().fold(batches, Batches::shuffle);
                Ok(batches.into_epoch(epoch).map(Ok))
            }
        }
    )*};
}
tensors!([] Tensor, [] &Tensor, [X, Y] (X, Y), [X, Y] &(X, Y), [X, Y, W] (X, Y, W), [X, Y, W] &(X, Y, W));

/// Data of which each rank reads its own part, as after
/// [`Dataset::shard`](crate::data::Dataset::shard). A step takes one whole batch from each rank.
#[derive(Debug, Clone)]
pub struct Sharded<D>(pub D);

impl<D: Data> Data for Sharded<D> {
    type Batch = D::Batch;

    fn batches(
        &self,
        epoch: usize,
        seed: Option<u64>,
    ) -> Result<impl Iterator<Item = Result<D::Batch>>> {
        self.0.batches(epoch, seed)
    }

    fn is_sharded(&self) -> bool {
        true
    }
}
