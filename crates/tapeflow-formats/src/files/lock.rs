//! Writers that take turns, whether they are threads or processes.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::paths::{TEMPORARY, folder_of, is_at, remove, through_links};
use super::staged::nearest_folder;
use crate::Result;
use crate::error::at;

/// How often the holder touches its file, on a file system that has no locks.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long with no heartbeat, the holder is taken for dead.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(5);

/// The exclusive right to write a file and those that go with it, until this is dropped.
///
/// The lock is a temporary file beside that one. The system locks it, and unlocks it if the holder
/// dies. Where the file system has no locks, the holder is whoever has created the file.
pub struct Lock {
    path: PathBuf,
    file: File,
    _heartbeat: Option<Sender<()>>,
}

impl Lock {
    /// Waits for the turn to write `subject`, whose folder is made if need be.
    pub fn on(subject: &Path) -> Result<Self> {
        let name = subject.file_name().unwrap_or_default().as_encoded_bytes();
        let name = format!("{TEMPORARY}lock-{:08x}", crc32c::crc32c(name));
        at(folder_of(subject), || {
            let path = through_links(&subject.with_file_name(name))?;
            nearest_folder(&path)?;
            fs::create_dir_all(folder_of(&path))?;
            Self::wait_for(path)
        })
    }

    fn wait_for(path: PathBuf) -> Result<Self> {
        let mut last_beat = (None, Instant::now());
        loop {
            let (file, is_new) = match File::create_new(&path) {
                Ok(file) => (file, true),
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
                // NFS locks only what is open for writing, which another user's file may not be.
                Err(_) => {
                    match File::options().write(true).open(&path).or_else(|_| File::open(&path)) {
                        Err(error) if error.kind() == ErrorKind::NotFound => continue,
                        opened => (opened?, false),
                    }
                }
            };
            let locked = loop {
                match file.lock() {
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    locked => break locked,
                }
            };
            match locked {
                Ok(()) if is_at(&file, &path) => return Ok(Self { path, file, _heartbeat: None }),
                // The last holder has removed this file, so the lock is the next one.
                Ok(()) => {}
                Err(_) if is_new => return Ok(Self { _heartbeat: Some(beat(&file)?), path, file }),
                Err(_) => {
                    let beat = file.metadata().and_then(|file| file.modified()).ok();
                    if beat != last_beat.0 {
                        last_beat = (beat, Instant::now());
                    } else if last_beat.1.elapsed() > PATIENCE && is_at(&file, &path) {
                        remove(&path)?;
                    }
                    thread::sleep(POLL);
                }
            }
        }
    }
}

/// Touches `file` again and again, until the sender is dropped.
fn beat(file: &File) -> Result<Sender<()>> {
    let (file, (sender, stop)) = (file.try_clone()?, mpsc::channel());
    thread::Builder::new().spawn(move || {
        while stop.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
            _ = file.set_modified(SystemTime::now());
        }
    })?;
    Ok(sender)
}

impl Drop for Lock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
        _ = self.file.unlock();
    }
}
