//! A table that never changes.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use tapeflow_kernels::fingerprint::{concatenated, fingerprint};

use super::index::{self, Keys};
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::graph::trace::isolated;
use crate::engine::op::{Op, Primitive, Purity, Several, StringUse, apply_built_in, compose};
use crate::engine::ops::create::iota;
use crate::engine::tensor::like;
use crate::*;

/// A table from strings or integers to values of any dtype. Cloning one is cheap.
///
/// ```
/// use tapeflow::lookup::StaticHashTable;
///
/// let prices = StaticHashTable::new(["tea", "cake"], [2.5f32, 4.0], 0)?;
/// assert_eq!(prices.lookup(["cake", "air"]).to_vec::<f32>()?, [4.0, 0.0]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct StaticHashTable {
    entries: Entries,
    default: Tensor,
}

impl StaticHashTable {
    /// `keys` and `values` are vectors of one length. A key that has two values is an error.
    #[track_caller]
    pub fn new(
        keys: impl IntoTensor,
        values: impl IntoTensor,
        default: impl IntoTensor,
    ) -> Result<Self> {
        let entries = Entries::new(keys.into_tensor(), values.into_tensor())?;
        let default = isolated(|| like(default, entries.values.dtype()));
        TensorSpec::new(entries.values.dtype(), []).check_fit(default.spec()?, "the default")?;
        Ok(Self { entries, default })
    }

    /// The value for each of `keys`, or the default.
    #[track_caller]
    pub fn lookup(&self, keys: impl IntoTensor) -> Tensor {
        let keys = like(keys, self.entries.index.keys.dtype());
        compose("LookupTableFind", [self.default.clone(), keys], |[default, keys]| {
            self.entries.find(keys, default)
        })
    }

    /// The number of keys.
    pub fn size(&self) -> usize {
        self.entries.len()
    }
}

/// Distinct keys, and a value for each.
#[derive(Debug, Clone)]
pub(crate) struct Entries {
    index: Arc<Index>,
    values: Tensor,
}

struct Index {
    keys: Tensor,
    slots: Vec<u32>,
    /// A hash of all the keys, in order.
    digest: u64,
}

impl Entries {
    pub(crate) fn new(keys: Tensor, values: Tensor) -> Result<Self> {
        let [keys, values] = [keys, values].map(|x| x.known_value().cloned().unwrap_or(x));
        keys.dtype().require(|dtype| dtype == DType::String || dtype.is_integer())?;
        let (all, of_values) = (Keys::of(&keys)?, Keys::of(&values)?);
        keys.shape()?.of_rank::<1>("a vector of keys")?;
        TensorSpec::new(values.dtype(), [all.len()]).check_fit(values.spec()?, "the values")?;
        let (mut slots, mut firsts) = (index::empty(all.len())?, Vec::new());
        for (place, key) in all.iter().enumerate() {
            let slot = index::slot_of(&slots, all, key);
            let Some(first) = (slots[slot] as usize).checked_sub(1) else {
                slots[slot] = place as u32 + 1;
                firsts.push(place);
                continue;
            };
            ensure!(
                of_values.get(first) == of_values.get(place),
                InvalidArgument,
                "entries {first} and {place} of a table give one key two values"
            );
        }
        if firsts.len() < all.len() {
            let [keys, values] = isolated(|| [keys, values].map(|x| gather(x, firsts.clone(), 0)));
            return Self::new(keys, values);
        }
        let digest = all.iter().map(fingerprint).fold(keys.dtype() as u64, concatenated);
        let values = isolated(|| stop_gradient(values));
        Ok(Self { index: Arc::new(Index { keys, slots, digest }), values })
    }

    pub(crate) fn len(&self) -> usize {
        self.values.dims().map_or(0, |dims| dims[0])
    }

    pub(crate) fn keys_and_values(&self) -> [Tensor; 2] {
        [self.index.keys.clone(), self.values.clone()]
    }

    /// The place of each of `keys` among the entries, or -1.
    pub(super) fn places(&self, keys: Tensor) -> Tensor {
        apply_built_in(PlaceInTable(self.index.clone()), keys)
    }

    pub(crate) fn find(&self, keys: Tensor, default: Tensor) -> Result<Tensor> {
        let (places, dtype) = (self.places(keys), self.values.dtype());
        ensure!(default.shape()?.len() == Some(1), Shape, "the default is not one value");
        let values = if self.len() == 0 { zeros([1], dtype) } else { self.values.clone() };
        or_default(gather(values, maximum(&places, 0), 0), places, reshape(default, []))
    }
}

/// `found`, with `default` in each row whose place is negative. No gradient passes a table.
pub(crate) fn or_default(found: Tensor, places: Tensor, default: Tensor) -> Result<Tensor> {
    let is_missing =
        (places.rank()?..found.rank()?).fold(less(places, 0), |x, _| expand_dims(x, -1));
    Ok(stop_gradient(select(is_missing, broadcast_to(default, found.dynamic_shape()), found)))
}

/// Gives the place of each key, or -1.
#[derive(Debug)]
struct PlaceInTable(Arc<Index>);

impl Op for PlaceInTable {
    fn name(&self) -> &'static str {
        "LookupTableFind"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.0.keys.dtype().same_as(inputs[0].dtype())?;
        Ok(TensorSpec::of(DType::I64, inputs[0].shape()?.clone()).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        index::places(&self.0.slots, Keys::of(&self.0.keys)?, &inputs[0]).map(Several::from)
    }
}

impl Primitive for PlaceInTable {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    /// The function fills its own table, which costs TensorFlow nothing once that is full. So the
    /// file needs no initializer, and the table's name, which follows from its keys, may be shared.
    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let wide = if self.0.keys.dtype() == DType::String { DType::String } else { DType::I64 };
        let (keys, wanted) = (isolated(|| cast(&self.0.keys, wide)), cast(&inputs[0], wide));
        let places = isolated(|| iota(&keys.dim(0)));
        let typed = |raw: Raw, [key, value]: [&str; 2]| raw.attr(key, wide).attr(value, DType::I64);
        let table = typed(Raw::new("HashTableV2", []), ["key_dtype", "value_dtype"])
            .attr("shared_name", &*format!("table_{:016x}", self.0.digest))
            .gives_one(Tensor::OPAQUE);
        let fill = Raw::new("LookupTableImportV2", [table.clone(), keys, places]);
        typed(fill, ["Tin", "Tout"]).has_effect().check()?;
        let find = Raw::new("LookupTableFindV2", [table, wanted, constant(-1i64)]);
        let found =
            typed(find, ["Tin", "Tout"]).purity(Purity::Reads).gives_one(outputs[0].clone());
        // TensorFlow infers no shape for the result.
        Ok(reshape(found, inputs[0].dynamic_shape()).into())
    }
}

impl PartialEq for PlaceInTable {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for PlaceInTable {}

impl Hash for PlaceInTable {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.digest.hash(state);
    }
}

impl fmt::Debug for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.keys.spec_unchecked().fmt(f)
    }
}
