//! Running sums and products.

use tapeflow_kernels::reduce::{self, Axis};

use super::cast::{in_double_precision, in_full_precision};
use super::elementwise::arithmetic::gap;
use super::recurrence::{running_product, weighted_sums_from_the_end};
use super::specs;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in, compose,
};
use crate::engine::tensor::{dispatch, like, resolve_axis};
use crate::{DType, IntoTensor, Result, SliceItem, Tensor, TensorSpec};
use crate::{equal, exp, fill, reverse, select};

/// The options of [`cumsum_with`] and the other running reductions. By default, each result
/// includes its own element and those before it.
#[derive(Debug, Clone, Copy, Default)]
pub struct CumulativeOptions {
    exclusive: bool,
    reverse: bool,
}

impl CumulativeOptions {
    /// Whether each result leaves out its own element.
    pub fn exclusive(self, exclusive: bool) -> Self {
        Self { exclusive, ..self }
    }

    /// Whether to start from the end.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// Applies `inclusive`, which runs forwards along `axis`, as these options say. It starts from
    /// `identity`.
    fn apply(
        self,
        x: Tensor,
        axis: isize,
        identity: Tensor,
        inclusive: fn(Tensor, usize) -> Tensor,
    ) -> Result<Tensor> {
        let axis = resolve_axis(axis, x.rank()?)?;
        let turned = |x| if self.reverse { reverse(x, axis) } else { x };
        let mut x = turned(x);
        if self.exclusive {
            let earlier = x.slice(SliceItem::from(..-1).on_axis(axis));
            x = fill(x.dynamic_shape(), identity)
                .with_slice(SliceItem::from(1..).on_axis(axis), earlier);
        }
        Ok(turned(inclusive(x, axis)))
    }
}

macro_rules! cumulatives {
    ($(
        $(#[$doc:meta])*
        $function:ident, $with:ident as $name:literal from $identity:expr, $inclusive:expr;
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $function(x: impl IntoTensor, axis: isize) -> Tensor {
            $with(x, axis, CumulativeOptions::default())
        }

        #[doc = concat!("As [`", stringify!($function), "`], with options.")]
        #[track_caller]
        pub fn $with(x: impl IntoTensor, axis: isize, options: CumulativeOptions) -> Tensor {
            compose($name, [x.into_tensor()], |[x]| {
                let identity = like($identity, x.dtype());
                options.apply(x, axis, identity, $inclusive)
            })
        }
    )*};
}

cumulatives! {
    /// The running sum along `axis`.
    ///
    /// ```
    /// assert_eq!(tapeflow::cumsum([1, 2, 3], 0).to_vec::<i32>()?, [1, 3, 6]);
    /// # Ok::<(), tapeflow::Error>(())
    /// ```
    cumsum, cumsum_with as "Cumsum" from 0, |x, axis| apply_built_in(Cumsum(axis), x);
    /// The running product along `axis`. Its derivatives are exact at zeros too.
    cumprod, cumprod_with as "Cumprod" from 1,
        |x, axis| in_double_precision(x, |x| running_product(&x, axis));
    /// The running [`reduce_logsumexp`](crate::reduce_logsumexp) along `axis`.
    cumulative_logsumexp, cumulative_logsumexp_with as "CumulativeLogsumexp"
        from f64::NEG_INFINITY,
        |x, axis| in_double_precision(x, |x| apply_built_in(CumulativeLogsumexp(axis), x));
}

/// The running sum along this axis.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cumsum(pub(crate) usize);

impl Op for Cumsum {
    fn name(&self) -> &'static str {
        "Cumsum"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        x.dtype.require(DType::is_numeric).map(|_| x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (axis, x) = (Axis::of(inputs[0].dims()?, self.0), &mut inputs[0]);
        match x.dtype() {
            DType::F32 => reduce::running_sum_of_f32(axis, x.values_mut()?),
            dtype => dispatch!(number, dtype, T => reduce::running_sum::<T>(axis, x.values_mut()?)),
        }
        Ok(x.clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(cumsum_with(
            dy.first(),
            self.0 as isize,
            CumulativeOptions::default().reverse(true),
        ))
        .into())
    }
}

impl Primitive for Cumsum {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(apply_built_in(Self(self.0 + 1), op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        // TensorFlow would keep the total in half precision.
        if inputs[0].dtype().is_half() {
            return Ok(in_full_precision(inputs[0].clone(), |x| cumsum(x, self.0 as isize)).into());
        }
        Raw::of("Cumsum", [inputs[0].clone(), crate::constant(self.0 as i32)]).gives(outputs)
    }
}

/// The running log-sum-exp along this axis. It takes only `f64`, since the gradient subtracts
/// results from each other and needs all their digits.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct CumulativeLogsumexp(pub(crate) usize);

impl Op for CumulativeLogsumexp {
    fn name(&self) -> &'static str {
        "CumulativeLogsumexp"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        x.dtype.require(|dtype| dtype == DType::F64).map(|_| x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let x = &mut inputs[0];
        reduce::running_logsumexp(Axis::of(x.dims()?, self.0), x.values_mut()?);
        Ok(x.clone().into())
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        // A part of -∞ has a share of 0, even if the whole is -∞ too.
        let share = |part: Tensor, whole: Tensor| {
            let is_nothing = equal(&part, f64::NEG_INFINITY);
            select(&is_nothing, 0, exp(select(&is_nothing, 0, gap(part, whole))))
        };
        let y = op.output(0);
        let [earlier, later] =
            [SliceItem::from(..-1), (1..).into()].map(|item| y.slice(item.on_axis(self.0)));
        let of_totals = weighted_sums_from_the_end(share(earlier, later), dy.first(), self.0);
        Ok(Some(share(op.input(0), y) * of_totals).into())
    }
}

impl Primitive for CumulativeLogsumexp {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(apply_built_in(Self(self.0 + 1), op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of(self.name(), [inputs[0].clone(), crate::constant(self.0 as i32)]).gives(outputs)
    }
}
