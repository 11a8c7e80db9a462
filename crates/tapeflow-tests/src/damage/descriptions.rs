//! Changing one value in the JSON that describes a model of Keras.

use fastrand::Rng;
use serde_json::{Value, json};

/// The path of each value within `value`.
fn places(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        Value::Array(all) => {
            all.iter().enumerate().for_each(|(at, own)| places(own, format!("{path}/{at}"), found));
        }
        // Nothing reads what an initializer holds.
        Value::Object(all) if !path.ends_with("initializer") => {
            all.iter().for_each(|(key, own)| places(own, format!("{path}/{key}"), found));
        }
        _ => {}
    }
    found.push(path);
}

fn any_place(value: &Value, rng: &mut Rng, is_wanted: impl Fn(&String) -> bool) -> Option<String> {
    let mut found = Vec::new();
    places(value, String::new(), &mut found);
    found.retain(is_wanted);
    rng.choice(found)
}

/// `own` with an odd value somewhere, or with one that `donor` has under the same key.
pub(super) fn damage(own: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let [mut own, donor]: [Value; 2] =
        [serde_json::from_slice(own).ok()?, serde_json::from_slice(donor).ok()?];
    let is_read = |path: &String| {
        !["/dtype/", "/build_config/", "/module"].iter().any(|own| path.contains(own))
    };
    let place = any_place(&own, rng, is_read)?;
    let key = &place[place.rfind('/')?..];
    let odd = json!([
        null,
        true,
        false,
        0,
        1,
        2,
        -1,
        -7,
        0.5,
        1e30,
        100_000,
        2_147_483_647,
        i64::MAX,
        i64::MIN,
        "",
        "a\u{1b}",
        [],
        [0],
        [1, 1],
        [2, 1, 0, 3],
        [[]],
        [null],
        {}
    ]);
    *own.pointer_mut(&place)? = match rng.bool() {
        true => rng.choice(odd.as_array()?)?.clone(),
        false => donor.pointer(&any_place(&donor, rng, |path| path.ends_with(key))?)?.clone(),
    };
    Some(own.to_string().into_bytes())
}
