//! A list of paths that is kept in a temporary file, since there may be millions.

use std::fs::File;
use std::io::{BufRead, BufReader, Result, Seek, SeekFrom, Write};
use std::sync::{Mutex, PoisonError};

/// How many paths are read to find one.
const BLOCK: usize = 16;

#[derive(Default)]
pub(super) struct Paths {
    /// The whole blocks, in which a zero ends each path.
    file: Mutex<Option<File>>,
    /// Where each of them starts.
    starts: Vec<u64>,
    /// The paths after those.
    rest: Vec<String>,
}

impl Paths {
    pub(super) fn len(&self) -> usize {
        self.starts.len() * BLOCK + self.rest.len()
    }

    pub(super) fn push(&mut self, path: String) -> Result<()> {
        self.rest.push(path);
        if self.rest.len() == BLOCK {
            let file = match self.file.get_mut().unwrap_or_else(PoisonError::into_inner) {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            self.starts.push(file.seek(SeekFrom::End(0))?);
            file.write_all((std::mem::take(&mut self.rest).join("\0") + "\0").as_bytes())?;
        }
        Ok(())
    }

    pub(super) fn get(&self, index: usize) -> Result<String> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let (Some(&start), Some(file)) = (self.starts.get(index / BLOCK), &mut *file) else {
            return Ok(self.rest[index % BLOCK].clone());
        };
        file.seek(SeekFrom::Start(start))?;
        let path =
            BufReader::with_capacity(1 << 10, file).split(0).nth(index % BLOCK).transpose()?;
        Ok(String::from_utf8_lossy(&path.unwrap_or_default()).into_owned())
    }
}
