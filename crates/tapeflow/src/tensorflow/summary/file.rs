//! The event file that a writer and its ops share.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tapeflow_formats::events::Log;

use crate::Result;
use crate::distribute::Strategy;
use crate::files::from_file;

/// Only the first rank has a file. On the others, appending does nothing.
#[derive(Debug, Clone)]
pub(super) struct EventFile(Option<Arc<Mutex<Log>>>);

impl EventFile {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let log = Strategy::current().is_chief().then(|| Log::create(folder));
        Ok(Self(log.transpose().map_err(from_file)?.map(|log| Arc::new(Mutex::new(log)))))
    }

    pub(super) fn append(
        &self,
        event: impl FnOnce(&mut Log) -> tapeflow_formats::Result<()>,
    ) -> Result<()> {
        let Some(log) = &self.0 else { return Ok(()) };
        event(&mut log.lock().unwrap_or_else(PoisonError::into_inner)).map_err(from_file)
    }
}
