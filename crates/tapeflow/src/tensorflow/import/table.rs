//! Lookup tables, which a model fills once as it is loaded.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::engine::error::{ensure, error};
use crate::engine::op::{Op, Primitive, Several, apply_opaque};
use crate::{DType, Result, Tensor, TensorSpec};
use crate::{concat, equal, expand_dims, gather, reshape};

pub(crate) struct Table {
    pub(super) key_dtype: DType,
    pub(super) value_dtype: DType,
    contents: OnceLock<Contents>,
}

struct Contents {
    keys: Tensor,
    values: Tensor,
    places: HashMap<Box<[u8]>, usize>,
}

/// Each element, as bytes that are equal if the elements are.
fn as_bytes(x: &Tensor) -> Result<Vec<Box<[u8]>>> {
    match x.dtype() {
        DType::String => x.to_vec(),
        dtype => Ok(x.bytes()?.chunks(dtype.width()).map(Box::from).collect()),
    }
}

impl Table {
    pub(super) fn new(key_dtype: DType, value_dtype: DType) -> Self {
        Self { key_dtype, value_dtype, contents: OnceLock::new() }
    }

    /// As in TensorFlow, a table that is full already stays as it is.
    pub(super) fn fill(&self, keys: Tensor, values: Tensor) -> Result<()> {
        let [keys, values] = [keys, values].map(|x| x.known_value().cloned().unwrap_or(x));
        let key_bytes = as_bytes(&keys)?;
        TensorSpec::new(self.key_dtype, [key_bytes.len()]).check_fit(keys.spec()?, "the keys")?;
        TensorSpec::new(self.value_dtype, [key_bytes.len()])
            .check_fit(values.spec()?, "the values")?;
        let (value_bytes, mut places) = (as_bytes(&values)?, HashMap::new());
        for (place, key) in key_bytes.into_iter().enumerate() {
            let first = *places.entry(key).or_insert(place);
            ensure!(
                value_bytes[first] == value_bytes[place],
                InvalidArgument,
                "entries {first} and {place} of a table give one key two values"
            );
        }
        self.contents.get_or_init(|| Contents { keys, values, places });
        Ok(())
    }

    fn contents(&self) -> Result<&Contents> {
        self.contents
            .get()
            .ok_or_else(|| error!(Uninitialized, "a table is used before it is initialized"))
    }

    pub(super) fn len(&self) -> Result<usize> {
        Ok(self.contents()?.places.len())
    }

    pub(super) fn find(self: &Arc<Self>, keys: Tensor, default: Tensor) -> Result<Tensor> {
        let values = concat([self.contents()?.values.clone(), reshape(default, [1])], 0);
        Ok(gather(crate::stop_gradient(values), apply_opaque(PlaceInTable(self.clone()), keys), 0))
    }
}

/// Gives the place of each key among the entries, or their number if it is missing.
struct PlaceInTable(Arc<Table>);

impl Op for PlaceInTable {
    fn name(&self) -> &'static str {
        "LookupTableFind"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.0.key_dtype.same_as(inputs[0].dtype())?;
        Ok(TensorSpec::of(DType::I64, inputs[0].shape()?.clone()).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let Contents { keys, places, .. } = self.0.contents()?;
        let missing = keys.dims()?[0];
        let found = as_bytes(&inputs[0])?
            .into_iter()
            .map(|key| places.get(&key).copied().unwrap_or(missing) as i64);
        Ok(Tensor::from_vec(found.collect(), inputs[0].dims()?)?.into())
    }
}

impl Primitive for PlaceInTable {
    /// The op is exported as a search through all the keys, so that the file has no table to
    /// initialize.
    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let wanted = expand_dims(&inputs[0], -1);
        let matches = concat(
            [
                equal(&wanted, &self.0.contents()?.keys),
                crate::ones(wanted.dynamic_shape(), DType::Bool),
            ],
            -1,
        );
        Ok(crate::argmax(crate::cast(matches, DType::I32), -1).into())
    }
}

impl fmt::Debug for PlaceInTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PlaceInTable")
    }
}
