//! Protocol buffers as text, as in a `.pbtxt` file.
//!
//! Text is turned into the binary form, with every field, so that a model which was read as text is
//! saved whole.

mod schema;
mod tokens;

use prost::encoding::{WireType, encode_key, encode_varint};
use tokens::Tokens;

use crate::Result;
use crate::error::{ensure, error};

/// That of the binary form's reader.
const MAX_DEPTH: usize = 100;

/// The binary form of the `text` of a `message`, such as `GraphDef` or `SavedModel`.
pub fn to_binary(text: &[u8], message: &'static str) -> Result<Vec<u8>> {
    let mut tokens = Tokens::new(text);
    fields(&mut tokens, message, None, 0)
        .map_err(|error| error.within(format_args!("line {}", tokens.line())))
}

/// Reads the fields of a `message`, and the mark at its `end`.
fn fields(
    tokens: &mut Tokens,
    message: &'static str,
    end: Option<u8>,
    depth: usize,
) -> Result<Vec<u8>> {
    ensure!(depth <= MAX_DEPTH, Damaged, "messages nest more than {MAX_DEPTH} deep");
    let mut out = Vec::new();
    while !end.map_or(tokens.peek().is_none(), |end| tokens.take(end)) {
        let (number, kind) = if message == "Any" && tokens.take(b'[') {
            // The contents are written out, under the URL of their type.
            let url = tokens.word()?;
            tokens.expect(b']')?;
            put_bytes(1, url.as_bytes(), &mut out);
            let kind = url.split_once("/tensorflow.").and_then(|(_, name)| schema::message(name));
            (2, kind.ok_or_else(|| error!(Unsupported, "the type {url} is not known"))?)
        } else {
            let name = tokens.word()?;
            let unknown = || error!(Damaged, "a {message} has no field {name:?}");
            schema::field(message, name).ok_or_else(unknown)?
        };
        tokens.take(b':');
        if tokens.take(b'[') {
            while !tokens.take(b']') {
                value(tokens, number, kind, depth, &mut out)?;
                tokens.take(b',');
            }
        } else {
            value(tokens, number, kind, depth, &mut out)?;
        }
        let _ = tokens.take(b',') || tokens.take(b';');
    }
    Ok(out)
}

fn put_bytes(number: u32, bytes: &[u8], out: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(bytes.len() as u64, out);
    out.extend(bytes);
}

/// Reads one value of a field, and adds the field to `out`.
fn value(
    tokens: &mut Tokens,
    number: u32,
    kind: &'static str,
    depth: usize,
    out: &mut Vec<u8>,
) -> Result<()> {
    let (form, bits) = match kind {
        "bool" | "int" | "long" | "zigzag" | "fixed" | "float" | "double" => {
            let word = tokens.word()?;
            scalar(word, kind)
                .ok_or_else(|| error!(Damaged, "{word:?} is not a value of this field"))?
        }
        "bytes" => return tokens.string().map(|bytes| put_bytes(number, &bytes, out)),
        message => {
            let end = if tokens.take(b'<') { b'>' } else { tokens.expect(b'{').map(|()| b'}')? };
            return fields(tokens, message, Some(end), depth + 1)
                .map(|own| put_bytes(number, &own, out));
        }
    };
    encode_key(number, form, out);
    match form {
        WireType::ThirtyTwoBit => out.extend((bits as u32).to_le_bytes()),
        WireType::SixtyFourBit => out.extend(bits.to_le_bytes()),
        _ => encode_varint(bits, out),
    }
    Ok(())
}

fn scalar(word: &str, kind: &str) -> Option<(WireType, u64)> {
    // As in C, a float may end in `f`.
    let real = if word.ends_with("inf") { word } else { word.strip_suffix('f').unwrap_or(word) };
    Some(match (kind, word) {
        ("float", _) => (WireType::ThirtyTwoBit, real.parse::<f32>().ok()?.to_bits().into()),
        ("double", _) => (WireType::SixtyFourBit, real.parse::<f64>().ok()?.to_bits()),
        ("bool", "true" | "True" | "t" | "1") => (WireType::Varint, 1),
        ("bool", "false" | "False" | "f" | "0") => (WireType::Varint, 0),
        ("fixed", _) => (WireType::SixtyFourBit, integer(word)? as u64),
        ("zigzag", _) => {
            integer(word).map(|own| (WireType::Varint, (own << 1 ^ own >> 63) as u64))?
        }
        ("long", _) => (WireType::Varint, integer(word)? as u64),
        ("int", _) => {
            let value = integer(word).or_else(|| Some(schema::enum_value(word)?.into()))?;
            (WireType::Varint, i32::try_from(value).ok()? as u64)
        }
        _ => return None,
    })
}

/// A signed or an unsigned number of 64 bits, in C's notation.
fn integer(word: &str) -> Option<i64> {
    let (is_negative, digits) =
        word.strip_prefix('-').map_or((false, word), |digits| (true, digits));
    let size = match digits.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    if is_negative {
        0i64.checked_sub_unsigned(size.ok()?)
    } else {
        size.ok().map(|size| size as i64)
    }
}
