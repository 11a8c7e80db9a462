//! The header of an npy file, which is a dictionary in Python's syntax.

use crate::Result;
use crate::error::{ensure, error};

/// How far brackets may nest. Only the fields of records, or a writer's own keys, nest at all.
const MAX_DEPTH: usize = 64;

pub(super) struct Header {
    /// The dtype, such as `<f4`.
    pub(super) descr: String,
    pub(super) is_fortran_order: bool,
    pub(super) dims: Vec<usize>,
}

impl Header {
    /// The keys may come in any order, and others are passed over.
    pub(super) fn parse(mut text: &[u8]) -> Result<Self> {
        let entries = match Literal::parse(&mut text, MAX_DEPTH) {
            Some(Literal::Dictionary(entries)) if text.trim_ascii().is_empty() => entries,
            _ => return Err(error!(Damaged, "the header is not a dictionary of Python")),
        };
        let field = |name: &str| {
            let entry = entries.iter().rfind(|(key, _)| *key == Literal::Text(name.as_bytes()));
            entry.map(|(_, value)| value)
        };
        let wrong = |name| error!(Damaged, "the header's {name:?} is missing or wrong");
        let is_fortran_order = match field("fortran_order") {
            Some(Literal::Word(flag @ (b"True" | b"False"))) => *flag == b"True",
            _ => return Err(wrong("fortran_order")),
        };
        let dims = field("shape").and_then(Literal::sizes).ok_or_else(|| wrong("shape"))?;
        ensure!(
            !matches!(field("descr"), Some(Literal::Sequence(_))),
            Unsupported,
            "an array of records is no tensor; save each field alone"
        );
        let Some(Literal::Text(descr)) = field("descr") else { return Err(wrong("descr")) };
        Ok(Self { descr: String::from_utf8_lossy(descr).into(), is_fortran_order, dims })
    }
}

#[derive(PartialEq)]
enum Literal<'a> {
    /// A string, with its escapes as they are written.
    Text(&'a [u8]),
    /// A number, `True`, `False` or `None`.
    Word(&'a [u8]),
    /// A tuple or a list.
    Sequence(Vec<Self>),
    Dictionary(Vec<(Self, Self)>),
}

impl<'a> Literal<'a> {
    /// Takes one literal off the front of `text`.
    fn parse(text: &mut &'a [u8], depth_left: usize) -> Option<Self> {
        let depth_left = depth_left.checked_sub(1)?;
        let inner = |text: &mut &'a [u8]| Self::parse(text, depth_left);
        if take(text, b'{') {
            let entry =
                |text: &mut _| Some((inner(text).filter(|_| take(text, b':'))?, inner(text)?));
            return items(text, b'}', entry).map(Self::Dictionary);
        }
        if let Some([_, close]) = [b"()", b"[]"].into_iter().find(|[open, _]| take(text, *open)) {
            return items(text, *close, inner).map(Self::Sequence);
        }
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-._".contains(byte);
        let word = text.split_off(..text.iter().take_while(is_in_word).count())?;
        match (word, *text) {
            // Python 2 wrote some strings as `u'<f4'`.
            (b"" | b"u" | b"b", [quote @ (b'\'' | b'"'), rest @ ..]) => {
                let mut len = 0;
                while rest.get(len)? != quote {
                    len += if rest[len] == b'\\' { 2 } else { 1 };
                }
                *text = &rest[len + 1..];
                Some(Self::Text(&rest[..len]))
            }
            _ => (!word.is_empty()).then_some(Self::Word(word)),
        }
    }

    fn sizes(&self) -> Option<Vec<usize>> {
        let Self::Sequence(sizes) = self else { return None };
        let size = |size: &Self| {
            let Self::Word(digits) = size else { return None };
            // Python 2 wrote sizes as `3L`.
            let digits = str::from_utf8(digits.strip_suffix(b"L").unwrap_or(digits)).ok()?;
            Some(digits.parse::<u64>().ok()?.try_into().unwrap_or(usize::MAX))
        };
        sizes.iter().map(size).collect()
    }
}

/// Takes any white space off the front of `text`, and then `mark` if that comes next.
fn take(text: &mut &[u8], mark: u8) -> bool {
    *text = text.trim_ascii_start();
    text.strip_prefix(&[mark]).map(|rest| *text = rest).is_some()
}

/// Takes items and the commas after them off the front of `text`, up to the bracket `close`.
fn items<'a, T>(
    text: &mut &'a [u8],
    close: u8,
    item: impl Fn(&mut &'a [u8]) -> Option<T>,
) -> Option<Vec<T>> {
    let mut items = Vec::new();
    while !take(text, close) {
        items.push(item(text)?);
        if !take(text, b',') {
            return take(text, close).then_some(items);
        }
    }
    Some(items)
}
