//! Ops between tensors and the bytes of files. Those bytes may come from strangers, so the formats
//! crate checks each size that they declare before it allocates.

pub(crate) mod bytes;
pub(crate) mod images;
pub(crate) mod sound;

use crate::engine::ops::strings::shape_of_strings;
use crate::{Result, Tensor};

/// Fails unless `x` is the bytes of one file.
pub(crate) fn check_one_file(x: &Tensor) -> Result<()> {
    shape_of_strings(x)?.of_rank::<0>("the bytes of one file, as a scalar string").map(drop)
}
