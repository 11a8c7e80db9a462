//! The fields of each message, by their names in text.

use std::collections::HashMap;
use std::sync::LazyLock;

/// A field's number and type, by the names of its message and of itself.
type Fields = HashMap<(&'static str, &'static str), (u32, &'static str)>;

static FIELDS: LazyLock<Fields> = LazyLock::new(|| {
    let lines = include_str!("schema.txt").lines().filter(|line| !line.starts_with('#'));
    let (mut fields, mut message) = (Fields::new(), "");
    for word in lines.flat_map(str::split_whitespace) {
        match word.split(':').collect::<Vec<_>>()[..] {
            [number, name, kind] => {
                fields.insert((message, name), (number.parse().expect("a number"), kind));
            }
            _ => message = word,
        }
    }
    fields
});

/// The number and the type of a field of `message`, which may be the type of a map.
pub(super) fn field(message: &'static str, name: &str) -> Option<(u32, &'static str)> {
    match (message.split_once('>'), name) {
        (Some((key, _)), "key") => Some((1, key)),
        (Some((_, value)), "value") => Some((2, value)),
        _ => FIELDS.get(&(message, name)).copied(),
    }
}

/// The message called `name`.
pub(super) fn message(name: &str) -> Option<&'static str> {
    FIELDS.keys().map(|&(message, _)| message).find(|&message| message == name)
}

/// The number of an enum's value. That of a reference to a dtype is 100 more than the dtype's.
pub(super) fn enum_value(name: &str) -> Option<u32> {
    let of_reference = || Some(field("enums", name.strip_suffix("_REF")?)?.0 + 100);
    field("enums", name).map(|(number, _)| number).or_else(of_reference)
}
