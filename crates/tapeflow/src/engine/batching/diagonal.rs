//! The responses of a linear body to all the unit vectors.
//!
//! Unit vector `i` is zero outside row `i`, and so is all that ops compute from it while they treat
//! the rows apart. One tensor then holds row `i` of the `i`th response for every `i`, and costs as
//! much as one response. It is said to be *diagonal*. The responses part only at an op that sums over
//! the rows. So the Jacobian of a batch's losses costs one backward pass and the examples' own
//! products, and no Jacobian multiplies by an identity matrix.

use super::map::vectorized_map;
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Cut, Origin};
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::{SizesOf, product};
use crate::engine::tensor::owned_specs;
use crate::{Dim, Result, Tensor, TensorSpec};
use crate::{broadcast_to, cast, equal, gather, reshape, select, transpose};

/// Ones at element number `place` of the axes of `like` from number `first` on, and zeros elsewhere.
pub(crate) fn unit_vector(like: &Tensor, first: usize, place: Tensor) -> Tensor {
    let shape = like.dynamic_shape();
    let is_there = equal(iota(&product(&shape[first..])), place);
    broadcast_to(reshape(cast(is_there, like.dtype()), &shape[first..]), shape)
}

/// The results of `linear`, stacked over each [`unit_vector`] for `like` and `first`.
pub(crate) fn responses(linear: &Body, like: &Tensor, first: usize) -> Result<Vec<Tensor>> {
    let places = |first: usize| iota(&product(&like.dynamic_shape()[first..]));
    let dims = like
        .dims()
        .ok()
        .filter(|dims| first == 0 && !dims.contains(&0) && !inspects_argument(linear));
    let Some((axis, &rows)) = dims.into_iter().flatten().enumerate().find(|(_, size)| **size > 1)
    else {
        return vectorized_map(
            |place| linear.replay(vec![unit_vector(like, first, place)]),
            places(first),
        );
    };
    let in_row = |row: Tensor| {
        let diagonal = Diagonal { rows, row };
        let respond = |place| diagonal.respond(linear, unit_vector(like, axis + 1, place), axis);
        vectorized_map(respond, places(axis + 1))
    };
    let join = |stack: Tensor| {
        let shape = stack.dynamic_shape();
        reshape(stack, [&[product(&shape[..2])], &shape[2..]].concat())
    };
    Ok(vectorized_map(in_row, iota(&rows.into()))?.into_iter().map(join).collect())
}

/// Whether `linear` tests its argument or scales by it, as a few rules do for their accuracy. What it
/// computes on the way then need not be zero where the argument is.
fn inspects_argument(linear: &Body) -> bool {
    let dependents = linear.dependents_of([linear.parameters[0].id()]);
    let reads_it = |node: &&Node| node.inputs.iter().any(|x| dependents.contains(&x.id()));
    let mut readers =
        linear.nodes.iter().filter(reads_it).filter(|node| node.op.downcast::<SizesOf>().is_none());
    readers.any(|node| !node.outputs.iter().any(|x| dependents.contains(&x.id())))
}

/// Computes the response to one `row` of `rows`, in a way that leaves the diagonal tensors the same
/// for every row. Batching then computes them once.
struct Diagonal {
    rows: usize,
    row: Tensor,
}

#[derive(Clone)]
struct Value {
    tensor: Tensor,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// It does not depend on the argument.
    Coefficient,
    /// The row's value is its part of this axis, with zeros around it.
    Diagonal(usize),
    /// The row's value, as it is.
    Dense,
}

impl Diagonal {
    /// The results of `linear` for the row's part of `axis` of `argument`.
    fn respond(&self, linear: &Body, argument: Tensor, axis: usize) -> Result<Vec<Tensor>> {
        let argument = Value { tensor: argument, kind: Kind::Diagonal(axis) };
        let capture = |x: &Tensor| Value { tensor: x.clone(), kind: Kind::Coefficient };
        let apply =
            |node: &Node, inputs| Origin::scope(Some(node.origin), || self.apply(node, inputs));
        Ok(linear
            .interpret(vec![argument], capture, apply)?
            .iter()
            .map(|x| self.dense(x))
            .collect())
    }

    fn apply(&self, node: &Node, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let tensors: Vec<_> = inputs.iter().map(|input| input.tensor.clone()).collect();
        let (tensors, kinds) = match self.cut(node, &inputs, &tensors) {
            _ if inputs.iter().all(|input| input.kind == Kind::Coefficient) => {
                (tensors, Err(Kind::Coefficient))
            }
            Some(cut) if cut.outputs.iter().all(Option::is_some) => (tensors, Ok(cut.outputs)),
            Some(cut) if cut.outputs.iter().all(Option::is_none) => {
                let part = |(x, axis): (Tensor, &Option<usize>)| {
                    axis.map_or(x.clone(), |axis| self.part(x, axis))
                };
                (tensors.into_iter().zip(&*cut.inputs).map(part).collect(), Err(Kind::Dense))
            }
            _ => (inputs.iter().map(|input| self.dense(input)).collect(), Err(Kind::Dense)),
        };
        let kind = |output: usize| match &kinds {
            Ok(axes) => axes[output].map_or(Kind::Dense, Kind::Diagonal),
            Err(kind) => *kind,
        };
        let outputs = node.apply(tensors)?.into_iter().enumerate();
        Ok(outputs.map(|(output, tensor)| Value { tensor, kind: kind(output) }).collect())
    }

    /// The cut of `node` whose parts are the rows of its diagonal inputs, if the others allow one.
    fn cut(&self, node: &Node, inputs: &[Value], tensors: &[Tensor]) -> Option<Cut> {
        let specs: Vec<TensorSpec> = owned_specs(&*node.outputs).ok()?;
        let all = || tensors.iter().map(Tensor::spec_unchecked).chain(&specs);
        all().all(|spec| spec.shape.known().is_some()).then_some(())?;
        let mut cuts = node.op.cuts(tensors, &specs).ok()?;
        if let (Kind::Diagonal(axis), true) = (inputs.first()?.kind, node.op.may_be_identity())
            && specs[..] == [tensors[0].spec_unchecked().clone()]
        {
            cuts.push(Cut::new(tensors, [Some(axis)], Some(axis)));
        }
        cuts.into_iter().find(|cut| {
            let agrees = |(input, axis): (&Value, &Option<usize>)| {
                input.kind == Kind::Coefficient || Some(input.kind) == axis.map(Kind::Diagonal)
            };
            let axes = cut.inputs.iter().chain(&*cut.outputs);
            let mut sizes = all().zip(axes).filter_map(|(spec, &axis)| spec.shape.size(axis?));
            inputs.iter().zip(&*cut.inputs).all(agrees)
                && sizes.all(|size| size.is_multiple_of(self.rows))
        })
    }

    /// The row's part of `axis` of `x`.
    fn part(&self, x: Tensor, axis: usize) -> Tensor {
        let mut shape = x.dynamic_shape();
        shape[axis] = shape[axis].clone().over(self.rows);
        let [before, after] = [&shape[..axis], &shape[axis..]].map(product);
        // Moving the axis first is done once for all rows, and leaves each part in one piece.
        let parts = transpose(reshape(x, [before, self.rows.into(), after]), [1, 0, 2]);
        reshape(gather(parts, &self.row, 0), shape)
    }

    fn dense(&self, value: &Value) -> Tensor {
        let Kind::Diagonal(axis) = value.kind else { return value.tensor.clone() };
        let (x, shape) = (&value.tensor, value.tensor.dynamic_shape());
        let owners = crate::math::floordiv(
            iota(&shape[axis]),
            shape[axis].clone().over(self.rows).at_least(1),
        );
        let along: Vec<Dim> = (axis..shape.len())
            .map(|own| if own == axis { shape[axis].clone() } else { 1.into() })
            .collect();
        select(reshape(equal(owners, &self.row), along), x, crate::zeros([], x.dtype()))
    }
}
