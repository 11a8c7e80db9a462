use super::heads::{in_groups, require_step_mask};
use crate::engine::op::try_compose;
use crate::engine::ops::attention::{Visibility, fused};
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::ops::identity::prevent_gradient;
use crate::engine::ops::require::require_shape;
use crate::engine::ops::slice::{SliceUpdate, box_at};
use crate::engine::tensor::like;
use crate::engine::variable::update;
use crate::neural::layers::{axis_len, check_sizes};
use crate::{DType, Dim, IntoTensor, Module, NewAxis, Result, Tensor, Variable, dims, s};
use crate::{debugging, less_equal, ones, reshape, select, stop_gradient, zeros, zeros_like};

/// The keys and values of the steps so far, for one attention layer to generate with.
///
/// Its room is set aside at the start. New steps are written in place, and the position is a
/// variable, so one trace of a step serves every position.
///
/// ```
/// use tapeflow::{self as tf, DType, layers::KeyValueCache};
///
/// let cache = KeyValueCache::new([1, 2, 100, 8], DType::F32)?;
/// let [prompt, next] = [5, 1].map(|steps| tf::ones([1, 2, steps, 8], DType::F32));
///
/// cache.attend(&prompt, &prompt, &prompt, None).check()?;
/// assert_eq!(cache.attend(&next, &next, &next, None).dims()?, [1, 2, 1, 8]);
/// assert_eq!(cache.position().scalar::<i64>()?, 6);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct KeyValueCache {
    keys: Variable,
    values: Variable,
    /// False at padding. Its shape is `[batch, 1, capacity, 1]`, so it is written as the keys are.
    is_real: Variable,
    position: Variable,
}

impl KeyValueCache {
    /// An empty cache for keys and values of shape `[batch, heads, capacity, depth]`, where
    /// `capacity` is the most steps that it can hold. Half precision is kept in `f32`.
    #[track_caller]
    pub fn new(dims: [usize; 4], dtype: DType) -> Result<Self> {
        Self::with_value_dim(dims, dims[3], dtype)
    }

    #[track_caller]
    pub(super) fn with_value_dim(dims: [usize; 4], value_dim: usize, dtype: DType) -> Result<Self> {
        check_sizes(NAME, ["batch", "heads", "capacity", "depth"].into_iter().zip(dims))?;
        try_compose(NAME, [], |[]| {
            let dtype = dtype.require(DType::is_floating)?.computed_as();
            let [batch, heads, capacity, _] = dims;
            let empty = |name, dims: &[usize], dtype| {
                Variable::builder(zeros(dims, dtype)).name(name).trainable(false).build()
            };
            Ok(Self {
                keys: empty("keys", &dims, dtype)?,
                values: empty("values", &[batch, heads, capacity, value_dim], dtype)?,
                is_real: empty("is_real", &[batch, 1, capacity, 1], DType::Bool)?,
                position: empty("position", &[], DType::I64)?,
            })
        })
    }

    /// The number of steps so far, padding included, as an `i64` scalar. It is the position of the
    /// next step.
    #[track_caller]
    pub fn position(&self) -> Tensor {
        self.position.value()
    }

    /// Forgets all the steps, to start on other sequences.
    #[track_caller]
    pub fn reset(&self) -> Result<()> {
        self.variables().iter().try_for_each(|variable| variable.assign(zeros_like(variable)))
    }

    /// Adds the keys and values of new steps, and gives the causal
    /// [`attention`](crate::nn::attention) of their queries to all the steps so far.
    ///
    /// All three have the shape `[batch, heads, steps, depth]`. The queries may have a multiple of
    /// the cache's heads, for grouped-query attention. A `mask` of shape `[batch, steps]` is false
    /// at padding, which gives zeros and stays hidden from later steps.
    ///
    /// Steps that do not fit are an error, and leave the cache as it was. A gradient through the
    /// cache is an error too.
    #[track_caller]
    pub fn attend(
        &self,
        query: impl IntoTensor,
        key: impl IntoTensor,
        value: impl IntoTensor,
        mask: Option<Tensor>,
    ) -> Tensor {
        let query = like(query, self.keys.dtype());
        let (key, value) = (like(key, query.dtype()), like(value, query.dtype()));
        compose_in_full_precision(NAME, [query, key, value], |inputs| {
            let mixed = self.advance(inputs.each_ref().map(stop_gradient), mask)?;
            // The tape loses sight of what a variable stores, so a gradient would be incomplete.
            Ok(prevent_gradient(mixed, &inputs, "a cache is for generation; train without it"))
        })
    }

    fn advance(&self, [query, key, value]: [Tensor; 3], mask: Option<Tensor>) -> Result<Tensor> {
        let [batch, heads, capacity] = [0, 1, 2].map(|axis| axis_len(&self.keys, axis));
        query.shape()?.of_rank::<4>("queries of shape [batch, heads, steps, depth]")?;
        let steps = query.dim(2);
        let checked = |x: Tensor, heads: Dim, store: &Variable, what| {
            store.dtype().same_as(x.dtype())?;
            require_shape(x, &dims![batch, heads, steps.clone(), axis_len(store, 3)], what)
        };
        let query = checked(query.clone(), query.dim(1), &self.keys, "the query")?;
        let key = checked(key, heads.into(), &self.keys, "the key")?;
        let value = checked(value, heads.into(), &self.values, "the value")?;
        let is_real = match mask {
            Some(mask) => require_step_mask(mask, batch.into(), steps.clone())?,
            None => ones(dims![batch, steps.clone()], DType::Bool),
        };
        let is_real = is_real.slice(s![.., NewAxis, .., NewAxis]);
        let real = |x: Tensor| select(&is_real, x, 0);

        let start = Dim::from(self.position());
        let end = (start.clone() + steps).to_tensor(DType::I64);
        let complaint = format!("the cache is full: it has room for {capacity} steps in all");
        debugging::assert(less_equal(&end, capacity), &complaint)?;
        write(&self.keys, &start, real(key))?;
        write(&self.values, &start, real(value))?;
        write(&self.is_real, &start, is_real.clone())?;

        // The offset hides the steps that are still to come, and the kernel does not read them.
        let flags = reshape(&self.is_real, [batch, 1, 1, capacity]);
        let visible = Visibility { offset: Some(start), flags: Some(flags) };
        let inputs = [real(query), self.keys.value(), self.values.value()];
        let mixed =
            in_groups(inputs, heads, visible, |inputs, visible| Ok(fused(inputs, visible)))?;
        mixed.check()?;
        self.position.assign(end)?;
        Ok(real(mixed))
    }
}

const NAME: &str = "KeyValueCache";

/// Puts `steps` in `store`, from position `start` on.
fn write(store: &Variable, start: &Dim, steps: Tensor) -> Result<()> {
    let (slicing, bounds) = box_at(&dims![0, 0, start.clone(), 0], &steps.dynamic_shape())?;
    update(std::slice::from_ref(store), SliceUpdate(slicing), [steps].into_iter().chain(bounds))
}
