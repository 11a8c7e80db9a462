//! The text file `checkpoint`, which lists the checkpoints of a folder.

use std::fmt::Write;
use std::path::Path;

use crate::error::{at, error};
use crate::files::{Location, Lock};
use crate::{ErrorKind, Result, files};

const FILE_NAME: &str = "checkpoint";

/// What the file says. A path is relative to its folder, or absolute.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct State {
    /// The prefix of the latest checkpoint.
    pub latest: String,
    /// The prefixes of those that are kept, the oldest first.
    pub kept: Vec<String>,
    /// When each of those was written, in seconds since 1970, if a manager wrote them.
    pub timestamps: Vec<f64>,
    /// TensorFlow's manager leaves alone what is older than this.
    pub last_preserved: Option<f64>,
}

impl State {
    /// The state of `folder`, if it has one.
    pub fn read(folder: &Location) -> Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        match path.read() {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
            Ok(bytes) => {
                at(path.path(), || Self::parse(&String::from_utf8_lossy(&bytes)).map(Some))
            }
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let mut state = Self::default();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        {
            if !line.is_empty() && !line.starts_with('#') {
                let understood = state.parse_line(line);
                understood.ok_or_else(|| error!(Damaged, "line {number} is not understood"))?;
            }
        }
        Ok(state)
    }

    fn parse_line(&mut self, line: &str) -> Option<()> {
        let (field, value) = line.split_once(':')?;
        let value = value.trim();
        match field.trim() {
            "model_checkpoint_path" => self.latest = unquoted(value)?,
            "all_model_checkpoint_paths" => self.kept.push(unquoted(value)?),
            "all_model_checkpoint_timestamps" => self.timestamps.push(value.parse().ok()?),
            "last_preserved_timestamp" => self.last_preserved = Some(value.parse().ok()?),
            _ => return None,
        }
        Some(())
    }

    /// Waits for the turn to read the state of `folder` and to write it back.
    pub fn lock(folder: &Path) -> Result<Lock> {
        Lock::on(&folder.join(FILE_NAME))
    }

    /// Runs `read`, and runs it again if the state of `folder` has been replaced meanwhile.
    pub fn undisturbed<T>(folder: &Location, mut read: impl FnMut() -> T) -> T {
        files::undisturbed(|| folder.join(FILE_NAME), |_| read())
    }

    /// Fails unless the state of `folder` could be written.
    pub fn check_write(folder: &Path) -> Result<()> {
        files::check_write(&folder.join(FILE_NAME), 1)
    }

    /// Replaces the state of `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut text = String::new();
        let mut line = |field: &str, value: String| _ = writeln!(text, "{field}: {value}");
        line("model_checkpoint_path", quoted(&self.latest));
        self.kept.iter().for_each(|path| line("all_model_checkpoint_paths", quoted(path)));
        for time in &self.timestamps {
            line("all_model_checkpoint_timestamps", time.to_string());
        }
        if let Some(time) = self.last_preserved {
            line("last_preserved_timestamp", time.to_string());
        }
        files::write_bytes(&folder.join(FILE_NAME), text.as_bytes())
    }
}

fn quoted(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        b'"' | b'\\' => format!("\\{}", byte as char),
        b' '..=b'~' => (byte as char).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

fn unquoted(text: &str) -> Option<String> {
    let inside =
        ['"', '\''].iter().find_map(|&mark| text.strip_prefix(mark)?.strip_suffix(mark))?;
    let (mut input, mut bytes) = (inside.bytes().peekable(), Vec::new());
    while let Some(byte) = input.next() {
        bytes.push(match (byte == b'\\').then(|| input.next()) {
            None => byte,
            Some(escape) => match escape? {
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                first @ b'0'..=b'3' => {
                    let digits = std::iter::from_fn(|| input.next_if(|b| matches!(b, b'0'..=b'7')));
                    digits.take(2).fold(first - b'0', |value, digit| value * 8 + (digit - b'0'))
                }
                other => other,
            },
        });
    }
    String::from_utf8(bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_escaped_as_in_protobuf_text() {
        assert_eq!(quoted("é \"a\"\\"), r#""\303\251 \"a\"\\""#);
        let state =
            State::parse("model_checkpoint_path: \"\\303\\251 \\\"a\\\"\\\\\"\r\n").unwrap();
        assert_eq!(state.latest, "é \"a\"\\");
    }
}
