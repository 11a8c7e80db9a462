//! Weights in the form that a kernel wants, kept for as long as they do not change.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Buffer, OutOfMemory};

/// Enough for a matrix and its transpose, and for a part of each.
const MOST_ENTRIES: usize = 4;
const MOST_BYTES: usize = 64 << 20;

/// Which part of a buffer was read, and how.
pub(crate) type Key = (&'static str, [usize; 5]);

/// What has been made of a buffer's contents. Writing to the buffer clears it.
#[derive(Default)]
pub struct Memo(Mutex<Vec<(Key, Option<Arc<Buffer>>)>>);

impl Memo {
    /// The `bytes` that `fill` writes for `key`. They are made when they are asked for the second
    /// time, since much is used only once.
    pub(crate) fn recall(
        &self,
        key: Key,
        bytes: usize,
        fill: &dyn Fn(&mut Buffer) -> Result<(), OutOfMemory>,
    ) -> Result<Option<Arc<Buffer>>, OutOfMemory> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((_, made)) = entries.iter_mut().find(|(own, _)| *own == key) else {
            if entries.len() < MOST_ENTRIES && bytes <= MOST_BYTES {
                entries.push((key, None));
            }
            return Ok(None);
        };
        if made.is_none() {
            let mut buffer = Buffer::new(bytes)?;
            fill(&mut buffer)?;
            *made = Some(Arc::new(buffer));
        }
        Ok(made.clone())
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        let entries = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !entries.is_empty() {
            entries.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memo_is_made_on_second_use_and_lasts_until_a_write() {
        let first_byte = |buffer: &Buffer, stamp: u8| {
            let fill = |made: &mut Buffer| {
                made.fill(stamp);
                Ok(())
            };
            buffer.memo().recall(("", [0; 5]), 1, &fill).unwrap().map(|made| made[0])
        };
        let mut buffer = Buffer::new(8).unwrap();
        assert_eq!([1, 2, 3].map(|stamp| first_byte(&buffer, stamp)), [None, Some(2), Some(2)]);
        buffer[0] = 1;
        assert_eq!([4, 5].map(|stamp| first_byte(&buffer, stamp)), [None, Some(5)]);
    }
}
