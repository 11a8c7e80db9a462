//! The options of a layer, or of anything else that Keras serialises.

use serde_json::{Map, Value};

use super::json::{items, number, unwrapped};
use crate::engine::error::error;
use crate::{DType, Error, Result, Tensor, cast, constant, reshape};

/// The largest size or count in a file. The product of two then does not overflow.
const MAX_COUNT: u64 = i32::MAX as u64;

/// The options of a layer, as its `get_config` gave them in Python.
#[derive(Debug, Clone, Default)]
pub struct Options(pub(crate) Map<String, Value>);

/// What an option can be read as: `bool`, `usize`, `u64`, `i64`, `f64`, `String`, a `Tensor`, or an
/// `Option` or a `Vec` of one. A lone value is a `Vec` of one.
pub trait OptionValue: sealed::FromJson {}

impl<T: sealed::FromJson> OptionValue for T {}

pub(crate) mod sealed {
    pub trait FromJson: Sized {
        fn from_json(value: &serde_json::Value) -> Option<Self>;
    }
}
use sealed::FromJson;

impl Options {
    /// Those of a serialised object.
    pub(crate) fn of(object: &Value) -> Self {
        Self::from(&object["config"])
    }

    /// The option called `name`. One that is missing counts as Python's `None`.
    pub fn get<T: OptionValue>(&self, name: &str) -> Result<T> {
        T::from_json(self.json(name)).ok_or_else(|| self.refusal(name))
    }

    /// As [`get`](Self::get), with a `default` for one that is missing or `None`.
    pub fn or<T: OptionValue>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get::<Option<T>>(name)?.unwrap_or(default))
    }

    pub(crate) fn json(&self, name: &str) -> &Value {
        self.0.get(name).unwrap_or(&Value::Null)
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        self.or(name, false)
    }

    /// A size of at least 1.
    pub(crate) fn size(&self, name: &str) -> Result<usize> {
        self.get(name).and_then(|size| if size > 0 { Ok(size) } else { Err(self.refusal(name)) })
    }

    /// A size of at least 1 for each of `count` axes. One size stands for all.
    pub(crate) fn sizes(&self, name: &str, count: usize, default: &[usize]) -> Result<Vec<usize>> {
        match self.or(name, default.to_vec())?[..] {
            ref sizes if sizes.contains(&0) => Err(self.refusal(name)),
            [size] => Ok(vec![size; count]),
            ref sizes if sizes.len() == count => Ok(sizes.to_vec()),
            _ => Err(self.refusal(name)),
        }
    }

    /// The value beside the word that the option is. The first is the default.
    pub(crate) fn choice<T: Clone>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let word = self.or(name, choices[0].0.to_owned())?;
        let found = choices.iter().find(|(own, _)| own.eq_ignore_ascii_case(&word));
        found.map(|(_, value)| value.clone()).ok_or_else(|| self.refusal(name))
    }

    pub(crate) fn refusal(&self, name: &str) -> Error {
        match self.json(name) {
            Value::Null => error!(Damaged, "the option {name:?} is missing"),
            value => error!(Unsupported, "the option {name:?} cannot be {}", shown(value)),
        }
    }
}

impl From<&Value> for Options {
    fn from(value: &Value) -> Self {
        Self(value.as_object().cloned().unwrap_or_default())
    }
}

/// The start of `value`, for a message.
pub(crate) fn shown(value: &Value) -> String {
    const MAX_CHARS: usize = 60;
    let text = value.to_string();
    let end = text.char_indices().nth(MAX_CHARS);
    end.map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

/// The dtype that Keras calls `name`.
pub(crate) fn dtype_called(name: &str) -> Result<DType> {
    let found = DTYPES.iter().find(|(own, _)| *own == name).map(|&(_, dtype)| dtype);
    found.ok_or_else(|| error!(Unsupported, "the dtype {name:?} is not supported"))
}

/// What Keras calls `dtype`.
pub(crate) fn name_of(dtype: DType) -> &'static str {
    DTYPES.iter().find(|(_, own)| *own == dtype).map_or("complex", |(name, _)| name)
}

const DTYPES: [(&str, DType); 14] = [
    ("float32", DType::F32),
    ("float64", DType::F64),
    ("float16", DType::F16),
    ("bfloat16", DType::BF16),
    ("int8", DType::I8),
    ("int16", DType::I16),
    ("int32", DType::I32),
    ("int64", DType::I64),
    ("uint8", DType::U8),
    ("uint16", DType::U16),
    ("uint32", DType::U32),
    ("uint64", DType::U64),
    ("bool", DType::Bool),
    ("string", DType::String),
];

macro_rules! scalars {
    ($($type:ty: |$value:ident| $read:expr;)*) => {$(
        impl FromJson for $type {
            fn from_json(value: &Value) -> Option<Self> {
                let $value = unwrapped(value);
                $read
            }
        }
    )*};
}

scalars! {
    bool: |value| value.as_bool().or(value.as_u64().map(|number| number != 0));
    f64: |value| number(value);
    i64: |value| value.as_i64().or(value.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i64));
    usize: |value| {
        let count = u64::try_from(i64::from_json(value)?).ok();
        count.filter(|&count| count <= MAX_COUNT).map(|count| count as usize)
    };
    u64: |value| u64::try_from(i64::from_json(value)?).ok();
    String: |value| value.as_str().map(str::to_owned);
}

impl<T: FromJson> FromJson for Option<T> {
    fn from_json(value: &Value) -> Option<Self> {
        if value.is_null() { Some(None) } else { T::from_json(value).map(Some) }
    }
}

impl<T: FromJson> FromJson for Vec<T> {
    fn from_json(value: &Value) -> Option<Self> {
        match unwrapped(value) {
            Value::Array(items) => items.iter().map(T::from_json).collect(),
            Value::Null => None,
            _ => Some(vec![T::from_json(value)?]),
        }
    }
}

/// Nested lists, in the dtype that an array has recorded, or else in the widest of their kind.
impl FromJson for Tensor {
    fn from_json(value: &Value) -> Option<Self> {
        let (mut dims, mut leaves) = (Vec::new(), vec![unwrapped(value)]);
        while let Some(Value::Array(first)) = leaves.first() {
            leaves.iter().all(|own| items(own).len() == first.len()).then_some(())?;
            dims.push(first.len());
            leaves = leaves.into_iter().flat_map(items).map(unwrapped).collect();
        }
        fn all<T>(leaves: &[&Value], read: fn(&Value) -> Option<T>) -> Option<Vec<T>> {
            leaves.iter().copied().map(read).collect()
        }
        let flat = (all(&leaves, Value::as_i64).map(constant))
            .or_else(|| all(&leaves, Value::as_bool).map(constant))
            .or_else(|| all(&leaves, number).map(constant))
            .or_else(|| all(&leaves, String::from_json).map(constant))?;
        let recorded = value["config"]["dtype"].as_str().and_then(|name| dtype_called(name).ok());
        let tensor = reshape(recorded.iter().fold(flat, |flat, &dtype| cast(flat, dtype)), dims);
        tensor.check().ok().map(|()| tensor)
    }
}
