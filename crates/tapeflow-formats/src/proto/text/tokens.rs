//! The words, strings and punctuation of a protocol buffer's text.

use crate::Result;
use crate::error::error;

pub(super) struct Tokens<'a> {
    text: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Tokens<'a> {
    pub(super) fn new(text: &'a [u8]) -> Self {
        Self { text, rest: text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text) }
    }

    /// The number of the line that has been reached.
    pub(super) fn line(&self) -> usize {
        let read = &self.text[..self.text.len() - self.rest.len()];
        read.iter().filter(|&&byte| byte == b'\n').count() + 1
    }

    fn take_while(&mut self, most: usize, is_taken: impl Fn(&u8) -> bool) -> &'a [u8] {
        let len = self.rest.iter().take(most).take_while(|byte| is_taken(byte)).count();
        self.rest.split_off(..len).unwrap_or_default()
    }

    /// The next byte that is neither white space nor in a comment.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest.first() {
                Some(b'#') => self.take_while(usize::MAX, |&byte| byte != b'\n'),
                next => return next.copied(),
            };
        }
    }

    /// Takes `mark`, if it is next.
    pub(super) fn take(&mut self, mark: u8) -> bool {
        self.peek() == Some(mark) && self.rest.split_off_first().is_some()
    }

    pub(super) fn expect(&mut self, mark: u8) -> Result<()> {
        self.take(mark).then_some(()).ok_or_else(|| error!(Damaged, "expected {:?}", mark as char))
    }

    /// A name or a number.
    pub(super) fn word(&mut self) -> Result<&'a str> {
        self.peek();
        let word = self
            .take_while(usize::MAX, |byte| byte.is_ascii_alphanumeric() || b"_.+-/".contains(byte));
        let word = str::from_utf8(word).ok().filter(|word| !word.is_empty());
        word.ok_or_else(|| error!(Damaged, "expected a name or a number"))
    }

    /// The bytes of one or more strings in a row, with C's escapes.
    pub(super) fn string(&mut self) -> Result<Vec<u8>> {
        let (mut bytes, mut has_string) = (Vec::new(), false);
        while let Some(quote) = [b'"', b'\''].into_iter().find(|&quote| self.take(quote)) {
            has_string = true;
            loop {
                bytes.extend(
                    self.take_while(usize::MAX, |byte| ![quote, b'\\', b'\n'].contains(byte)),
                );
                match self.rest.split_off_first() {
                    Some(b'\\') => self
                        .escape(&mut bytes)
                        .ok_or_else(|| error!(Damaged, "a string has an unknown escape"))?,
                    Some(&end) if end == quote => break,
                    _ => return Err(error!(Damaged, "a string has no end")),
                }
            }
        }
        has_string.then_some(bytes).ok_or_else(|| error!(Damaged, "expected a string"))
    }

    fn escape(&mut self, out: &mut Vec<u8>) -> Option<()> {
        let number =
            |digits: &[u8], radix| u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
        if let Some(code) = number(self.take_while(3, |byte| (b'0'..=b'7').contains(byte)), 8) {
            out.push(code.try_into().ok()?);
            return Some(());
        }
        let letter = *self.rest.split_off_first()?;
        let mut hexadecimal = |most| number(self.take_while(most, u8::is_ascii_hexdigit), 16);
        match letter {
            b'x' | b'X' => out.push(hexadecimal(2)? as u8),
            b'u' | b'U' => {
                let char = char::from_u32(hexadecimal(if letter == b'u' { 4 } else { 8 })?)?;
                out.extend(char.encode_utf8(&mut [0; 4]).bytes());
            }
            _ => out.push(
                b"\x07\x08\x0c\n\r\t\x0b?\\'\""
                    [b"abfnrtv?\\'\"".iter().position(|&own| own == letter)?],
            ),
        }
        Some(())
    }
}
