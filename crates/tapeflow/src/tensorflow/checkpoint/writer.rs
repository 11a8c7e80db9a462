//! Writing tensors under their keys.

use std::collections::BTreeMap;
use std::path::Path;

use tapeflow_formats::{bundle, files};

use crate::engine::error::ensure;
use crate::files::from_file;
use crate::tensorflow::to_array;
use crate::{Result, Tensor};

/// Writes a checkpoint of `tensors`.
pub(crate) fn write_entries(prefix: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    ensure!(
        !files::names_folder(prefix),
        InvalidArgument,
        "{prefix:?} is a folder; add a name for the checkpoint's files"
    );
    bundle::write(prefix, &stored(tensors)?).map_err(from_file)
}

/// `tensors` as a checkpoint holds them.
pub(crate) fn stored(tensors: &BTreeMap<String, Tensor>) -> Result<bundle::Tensors<'_>> {
    tensors.iter().map(|(key, tensor)| Ok((&**key, to_array(tensor)?.into()))).collect()
}
