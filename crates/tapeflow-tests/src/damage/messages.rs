//! Changing a protobuf message so that it still parses, with no knowledge of its schema.

use fastrand::Rng;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use tapeflow::saved_model::supported_ops;

use super::damage_bytes;

/// Where sizes, axes and counts tend to go wrong.
const EDGES: [i64; 20] = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    7,
    9,
    64,
    -1,
    -1,
    -2,
    -5,
    100_000,
    i32::MAX as i64,
    i32::MIN as i64,
    1 << 40,
    i64::MAX,
    i64::MIN,
];

#[derive(Clone)]
pub(super) struct Field {
    pub(super) tag: u32,
    pub(super) value: Value,
}

#[derive(Clone)]
pub(super) enum Value {
    Number(u64),
    Fixed(WireType, Vec<u8>),
    Bytes(Vec<u8>),
}

pub(super) fn decode(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let (tag, wire) = decode_key(&mut bytes).ok()?;
        let value = match wire {
            WireType::Varint => Value::Number(decode_varint(&mut bytes).ok()?),
            WireType::ThirtyTwoBit => Value::Fixed(wire, bytes.split_off(..4)?.to_vec()),
            WireType::SixtyFourBit => Value::Fixed(wire, bytes.split_off(..8)?.to_vec()),
            WireType::LengthDelimited => {
                let len = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                Value::Bytes(bytes.split_off(..len)?.to_vec())
            }
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        fields.push(Field { tag, value });
    }
    Some(fields)
}

pub(super) fn encode(fields: &[Field]) -> Vec<u8> {
    let mut out = Vec::new();
    for Field { tag, value } in fields {
        match value {
            Value::Number(number) => {
                encode_key(*tag, WireType::Varint, &mut out);
                encode_varint(*number, &mut out);
            }
            Value::Fixed(wire, bytes) => {
                encode_key(*tag, *wire, &mut out);
                out.extend(bytes);
            }
            Value::Bytes(bytes) => {
                encode_key(*tag, WireType::LengthDelimited, &mut out);
                encode_varint(bytes.len() as u64, &mut out);
                out.extend(bytes);
            }
        }
    }
    out
}

/// `message` with one field changed, at any depth. The walk takes the same tags through `donor`, so
/// what it finds there is of the right type: another op's name, input or attribute.
pub(super) fn damage(message: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = decode(message)?;
    let place = choose(&fields, rng)?;
    let mut alike = decode(donor).unwrap_or_default();
    alike.retain(|field| field.tag == fields[place].tag);
    let other =
        choose(&alike, rng).map_or_else(|| fields[place].clone(), |place| alike[place].clone());
    match (rng.u8(..32), &mut fields[place].value, &other.value) {
        (0, ..) => _ = fields.remove(place),
        (1, ..) => fields.insert(place, other),
        (2, ..) => fields[place] = other,
        (_, Value::Number(number), _) => *number = edge(rng) as u64,
        (_, Value::Fixed(_, bytes), _) => rng.fill(bytes),
        (_, Value::Bytes(own), Value::Bytes(other)) => damage_string(own, other, rng),
        _ => fields[place] = other,
    }
    Some(encode(&fields))
}

/// A field's place, with the longer ones likelier.
fn choose(fields: &[Field], rng: &mut Rng) -> Option<usize> {
    let weight = |field: &Field| match &field.value {
        Value::Bytes(bytes) => 2 + bytes.len().isqrt(),
        _ => 4,
    };
    let mut left = rng.usize(..fields.iter().map(weight).sum::<usize>().max(1));
    fields
        .iter()
        .position(|field| left.checked_sub(weight(field)).map(|rest| left = rest).is_none())
}

pub(super) fn edge(rng: &mut Rng) -> i64 {
    EDGES[rng.usize(..EDGES.len())]
}

/// Text, a message, or numbers that are packed in one of three ways.
fn damage_string(own: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    if !own.is_empty() && own.iter().all(u8::is_ascii_graphic) {
        let ops: Vec<_> = supported_ops().map(str::as_bytes).collect();
        match rng.u8(..8) {
            0 => damage_bytes(own, rng),
            1..=4 if ops.contains(&&own[..]) => *own = ops[rng.usize(..ops.len())].to_vec(),
            _ => *own = other.to_vec(),
        }
    } else if let Some(changed) = damage(own, other, rng) {
        *own = changed;
    } else if !own.is_empty() && own.len().is_multiple_of(4) && rng.bool() {
        let width = if own.len().is_multiple_of(8) && rng.bool() { 8 } else { 4 };
        let start = rng.usize(..own.len() / width) * width;
        own[start..][..width].copy_from_slice(&edge(rng).to_le_bytes()[..width]);
    } else {
        let (start, mut number) = (rng.usize(..=own.len()), Vec::new());
        encode_varint(edge(rng) as u64, &mut number);
        own.splice(start..own.len().min(start + 1), number);
    }
}
