//! The linear recurrence `h[t] = links[t - 1] * h[t - 1] + terms[t]`.
//!
//! Its gradient is the same recurrence run the other way, with no division. So the products that
//! are built on it have exact derivatives of every order, even at zeros.

use tapeflow_kernels::reduce::{self, Axis};

use super::elementwise::conjugate;
use super::specs;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
};
use crate::engine::tensor::dispatch;
use crate::*;

/// For each element, the product of the others along `axis`.
pub(crate) fn product_of_others(x: &Tensor, axis: usize) -> Tensor {
    let running_product = |backwards| {
        let op = Recurrence { axis, backwards };
        let start: SliceItem = if backwards { (-1..).into() } else { (..1).into() };
        apply_built_in(op, [op.senders(x), zeros_like(x).with_slice(start.on_axis(axis), 1)])
    };
    running_product(false) * running_product(true)
}

/// The product of each element and those before it along `axis`.
pub(crate) fn running_product(x: &Tensor, axis: usize) -> Tensor {
    let [first, rest] = [SliceItem::from(..1), (1..).into()].map(|item| item.on_axis(axis));
    let terms = zeros_like(x).with_slice(&first, x.slice(&first));
    apply_built_in(Recurrence { axis, backwards: false }, [x.slice(rest), terms])
}

/// `h[t] = links[t] * h[t + 1] + terms[t]` along `axis`.
pub(crate) fn weighted_sums_from_the_end(links: Tensor, terms: Tensor, axis: usize) -> Tensor {
    apply_built_in(Recurrence { axis, backwards: true }, [links, terms])
}

/// For each slice of `x`, the product of the other slices that have the same index in `indices`.
pub(crate) fn product_of_others_alike(x: Tensor, indices: &Tensor) -> Result<Tensor> {
    let (shape, count) = (x.dynamic_shape(), super::dims::product(&*indices.dynamic_shape()));
    let row = super::dims::product(&shape[indices.rank()?..]);
    let (indices, x) = (reshape(indices, [count.clone()]), reshape(x, [count, row]));
    let order = argsort(&indices, 0, Direction::Ascending);
    let (indices, x) = (expand_dims(gather(indices, &order, 0), 1), gather(x, &order, 0));
    let is_linked = equal(indices.slice(s![1..]), indices.slice(s![..-1]));
    let running_product = |backwards| {
        let op = Recurrence { axis: 0, backwards };
        let receivers: SliceItem = if backwards { (..-1).into() } else { (1..).into() };
        let starts =
            ones_like(&x).with_slice([receivers], cast(logical_not(&is_linked), x.dtype()));
        apply_built_in(op, [select(&is_linked, op.senders(&x), 0), starts])
    };
    Ok(reshape(
        gather(
            running_product(false) * running_product(true),
            argsort(order, 0, Direction::Ascending),
            0,
        ),
        shape,
    ))
}

/// Takes the links, which are one fewer along the axis, and the terms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Recurrence {
    axis: usize,
    backwards: bool,
}

impl Recurrence {
    /// The elements that have a successor.
    fn senders(self, x: &Tensor) -> Tensor {
        let item: SliceItem = if self.backwards { (1..).into() } else { (..-1).into() };
        x.slice(item.on_axis(self.axis))
    }
}

impl Op for Recurrence {
    fn name(&self) -> &'static str {
        "Recurrence"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [links, terms] = specs(inputs)?;
        let len = terms.shape.size(self.axis).map(|len| len.saturating_sub(1));
        TensorSpec::of(terms.dtype, terms.shape.with_size(self.axis, len))
            .check_fit(links, "the links")?;
        Ok(terms.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (links, axis) = (inputs[0].clone(), Axis::of(outputs[0].shape.dims()?, self.axis));
        dispatch!(number, links.dtype(), T => {
            reduce::recurrence::<T>(links.values()?, axis, self.backwards, inputs[1].values_mut()?);
        });
        Ok(inputs[1].clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0) | Keep::output(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let reversed = Self { backwards: !self.backwards, ..*self };
        let of_terms = apply_built_in(reversed, [conjugate(op.input(0)), dy.first()]);
        let of_links = op
            .wants(0)
            .then(|| reversed.senders(&of_terms) * conjugate(self.senders(&op.output(0))));
        Ok([of_links, Some(of_terms)].into())
    }
}

impl Primitive for Recurrence {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(apply_built_in(Self { axis: self.axis + 1, ..*self }, [op.stacked(0), op.stacked(1)])
            .into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut order: Vec<usize> = (0..inputs[1].rank()?).collect();
        order.swap(0, self.axis);
        let turned = |x: Tensor| if self.backwards { crate::reverse(x, 0) } else { x };
        let [links, terms] = [0, 1].map(|i| turned(crate::transpose(&inputs[i], &order)));
        let links = crate::concat([zeros_like(terms.slice(crate::s![..1])), links], 0);
        let start = crate::zeros(&terms.dynamic_shape()[1..], terms.dtype());
        let sums =
            crate::scan(|h: Tensor, (link, term)| Ok(h * link + term), (links, terms), start)?;
        Ok(crate::transpose(turned(sums), order).into())
    }
}
