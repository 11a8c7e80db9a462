//! JSON as Python writes it, and as Keras wraps its values.

use serde_json::Value;

use crate::Result;
use crate::engine::error::error;
pub(crate) use crate::layers::snake_case;

/// Python writes these bare, which JSON does not allow. Here they are strings, behind a zero.
const NOT_FINITE: [(&str, f64); 3] =
    [("-Infinity", f64::NEG_INFINITY), ("Infinity", f64::INFINITY), ("NaN", f64::NAN)];

fn quoted(word: &str) -> String {
    format!(r#""\u0000{word}""#)
}

pub(crate) fn parse(mut rest: &[u8], file: &str) -> Result<Value> {
    let (mut strict, mut is_in_string) = (Vec::with_capacity(rest.len()), false);
    while let [byte, ..] = *rest {
        let word = NOT_FINITE.iter().find(|(word, _)| rest.starts_with(word.as_bytes()));
        if let Some((word, _)) = word.filter(|_| !is_in_string) {
            strict.extend(quoted(word).bytes());
            rest = &rest[word.len()..];
            continue;
        }
        is_in_string ^= byte == b'"';
        let len = if byte == b'\\' { rest.len().min(2) } else { 1 };
        strict.extend(&rest[..len]);
        rest = &rest[len..];
    }
    serde_json::from_slice(&strict).map_err(|cause| error!(Damaged, "{file} is not JSON: {cause}"))
}

/// The text of `value`. It is ASCII, since Keras reads a folder's files in the local encoding.
pub(crate) fn print(value: &Value) -> String {
    let bare = |text: String, (word, _): &(&str, f64)| text.replace(&quoted(word), word);
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    NOT_FINITE.iter().fold(value.to_string(), bare).encode_utf16().map(escaped).collect()
}

/// The number that `value` is, finite or not.
pub(crate) fn number(value: &Value) -> Option<f64> {
    let word = value.as_str().and_then(|text| text.strip_prefix('\0'));
    value.as_f64().or(NOT_FINITE.iter().find(|own| Some(own.0) == word).map(|own| own.1))
}

/// What is inside a tuple, an array or bytes that Keras has wrapped, or else `value` itself.
pub(crate) fn unwrapped(value: &Value) -> &Value {
    const WRAPPERS: [&str; 6] =
        ["__tuple__", "__numpy__", "__tensor__", "__bytes__", "__tensorshape__", "TensorShape"];
    if !WRAPPERS.contains(&class_of(value)) {
        return value;
    }
    let config = &value["config"];
    value.get("items").or(config.get("value")).unwrap_or(config)
}

/// The class of a serialised object, without the package that it was registered in.
pub(crate) fn class_of(object: &Value) -> &str {
    let name = object["class_name"].as_str().unwrap_or_default();
    name.rsplit('>').next().unwrap_or(name)
}

/// The name of the function or the class that `value` gives. It may be a name, a serialised
/// function or a serialised object. What a user has registered keeps its package, and so is never
/// taken for Keras's own.
pub(crate) fn identifier(value: &Value) -> &str {
    let module = value["module"].as_str().unwrap_or("keras");
    match (value["class_name"].as_str(), value["registered_name"].as_str()) {
        (Some("function"), _) => value["config"].as_str().unwrap_or("function"),
        (Some(_), Some(registered)) if registered.contains('>') && !is_keras(module) => registered,
        (Some(class), _) => class,
        (None, _) => value.as_str().unwrap_or_default(),
    }
}

/// Whether a Python module is a part of Keras.
pub(crate) fn is_keras(module: &str) -> bool {
    matches!(module.split('.').next(), Some("keras" | "tf_keras" | "tensorflow"))
}

/// The items of a list. Anything else has none.
pub(crate) fn items(value: &Value) -> &[Value] {
    unwrapped(value).as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_are_not_finite_and_text_come_back_as_python_wrote_them() -> Result<()> {
        let text = r#"[NaN,-Infinity,Infinity,"NaN \" NaN","\u00e9\ud83d\ude00",0.1]"#;
        let value = parse(text.as_bytes(), "it")?;
        assert!(number(&value[0]).is_some_and(f64::is_nan));
        assert_eq!([1, 3].map(|at| number(&value[at])), [Some(f64::NEG_INFINITY), None]);
        assert_eq!(print(&value), text);
        Ok(())
    }
}
