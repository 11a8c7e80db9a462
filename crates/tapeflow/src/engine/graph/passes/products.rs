//! Passes that make matrix products fewer, larger, or narrower.

use std::collections::HashMap;
use std::sync::Arc;

use super::sums::adds_alike;
use super::{bytes, dims, simplify};
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::ops::gather::{Along, Gather};
use crate::engine::ops::join::Split;
use crate::engine::ops::matmul::{AddProduct, MatMul};
use crate::engine::tensor::{IdMap, IdSet};
use crate::linalg::{MatMulOptions, matmul_with};
use crate::{Tensor, TensorSpec, concat, reshape};

/// A product whose inner dimension is this large spends little of its time on reading and writing
/// its result.
const ENOUGH_TERMS: usize = 512;
/// The most other terms that may be kept alive while a sum waits for more thin products.
const MAX_OTHERS: usize = 4;

/// The unbatched products whose results are read just once, with whether each operand is
/// transposed.
fn lone_products(body: &Body) -> IdMap<(&Node, [bool; 2])> {
    let uses = body.uses();
    let lone = |node: &'_ Node| {
        let op = node.op.downcast::<MatMul>()?;
        let id = node.outputs[0].id();
        (node.is_plain() && op.is_single(&node.inputs[0], &node.inputs[1]) && uses[&id] == 1)
            .then_some((id, op.0))
    };
    let entry = |node| lone(node).map(|(id, transpose)| (id, (node, transpose)));
    body.nodes.iter().filter_map(entry).collect()
}

/// Where `a · bᵀ` is split and only one part is used, multiplies by just the rows of `b` for that
/// part. The pattern arises in the gradient of a layer whose input is a concatenation of data and
/// state.
pub(super) fn skip_unused_columns(body: Body) -> Body {
    let (products, uses) = (lone_products(&body), body.uses());
    let narrowed = |split: &Node| {
        split.op.downcast::<Split>()?;
        let &(product, [false, true]) = products.get(&split.inputs[0].id())? else { return None };
        let mut used =
            (0..split.outputs.len()).filter(|&i| uses.contains_key(&split.outputs[i].id()));
        let (index, None) = (used.next()?, used.next()) else { return None };
        let cols = |x: &Tensor| dims(x).last().copied().unwrap_or_default();
        let start: usize = split.outputs[..index].iter().map(cols).sum();
        let rows = start..start + cols(&split.outputs[index]);
        let is_narrower = split.is_checked && rows.len() < cols(&split.inputs[0]);
        is_narrower.then_some(())?;
        split.recomputed_as(index, product.inputs.to_vec(), |x| {
            let options = MatMulOptions::default().transpose_b(true);
            matmul_with(&x[0], x[1].slice(crate::s![rows]), options)
        })
    };
    let has_narrowed = std::cell::Cell::new(false);
    let narrower = body.replacing(|split| narrowed(split).inspect(|_| has_narrowed.set(true)));
    // Every step of an unrolled loop has sliced the same weight, so merge those slices.
    if has_narrowed.get() { simplify::deduplicate(&narrower) } else { narrower }
}

/// A sum that has not been taken yet.
#[derive(Default)]
struct Sum {
    /// The operands of products `aᵀ · b`, all with the same few rows.
    thin: Vec<[Tensor; 2]>,
    others: Vec<Tensor>,
}

/// Replaces a sum of products `aᵀ · b` that each have few rows with one product of the stacked
/// operands. The pattern arises in the gradient of a weight that an unrolled loop uses at every
/// step.
pub(super) fn stack_thin_terms(body: Body) -> Body {
    let (products, uses) = (lone_products(&body), body.uses());
    let added = body.nodes.iter().filter(|node| adds_alike(node)).flat_map(|node| &*node.inputs);
    let only_added: IdSet = added.map(Tensor::id).filter(|id| uses[id] == 1).collect();
    let thin = |term: &Tensor| {
        let &(product, [true, false]) = products.get(&term.id())? else { return None };
        let is_thin = (1..=ENOUGH_TERMS / 4).contains(&dims(&product.inputs[0])[0]);
        is_thin.then(|| [0, 1].map(|side| product.inputs[side].clone()))
    };

    // Every node is kept, and those whose results a stacked sum makes needless are then pruned.
    let (mut nodes, mut pending) = (Vec::new(), IdMap::<Sum>::default());
    for node in &body.nodes {
        if !adds_alike(node) {
            nodes.push(node.clone());
            continue;
        }
        let mut sum = Sum::default();
        for term in &*node.inputs {
            let part = pending.remove(&term.id());
            let part = part.or_else(|| Some(Sum { thin: vec![thin(term)?], others: Vec::new() }));
            sum.include(term, part);
        }
        let id = node.outputs[0].id();
        let is_enough = sum.thin.len() * sum.rows().unwrap_or(0) >= ENOUGH_TERMS
            || sum.others.len() > MAX_OTHERS;
        if only_added.contains(&id) && !is_enough && !sum.thin.is_empty() {
            pending.insert(id, sum);
            nodes.push(node.clone());
        } else {
            nodes.extend(sum.stacked(node).unwrap_or(vec![node.clone()]));
        }
    }
    body.with_nodes(nodes)
}

impl Sum {
    fn rows(&self) -> Option<usize> {
        self.thin.first().map(|[a, _]| dims(a)[0])
    }

    /// Adds `term` to the sum. If the term is itself a pending sum, `part`, whose products have the
    /// same number of rows, the two are merged.
    fn include(&mut self, term: &Tensor, part: Option<Self>) {
        match part.filter(|part| self.rows().is_none_or(|rows| part.rows() == Some(rows))) {
            Some(part) => {
                self.thin.extend(part.thin);
                self.others.extend(part.others);
            }
            None => self.others.push(term.clone()),
        }
    }

    /// Nodes that give this sum in place of `addition`, if there is anything to stack.
    fn stacked(self, addition: &Node) -> Option<Vec<Node>> {
        let count = Some(self.thin.len()).filter(|&count| count > 1)?;
        let inputs = self.thin.into_iter().flatten().chain(self.others).collect();
        addition.recomputed_as(0, inputs, |inputs| {
            let (operands, others) = inputs.split_at(2 * count);
            // Joined side by side and then reshaped, the rows of a batch can still be cut apart.
            let [a, b] = [0, 1].map(|side| {
                let joined = concat(operands[side..].iter().step_by(2), 1);
                reshape(joined, [(-1).into(), operands[side].dim(1)])
            });
            let product = matmul_with(a, b, MatMulOptions::default().transpose_a(true));
            others.iter().fold(product, |sum, term| term + sum)
        })
    }
}

/// Where each row of a stack is multiplied by the same matrix, multiplies the whole stack at once.
/// The pattern arises where an unrolled loop projects each step of its input.
pub(super) fn stack_rows(body: Body) -> Body {
    /// All the rows' products are held at once, where each might have been reduced and freed.
    const MAX_BYTES: usize = 32 << 20;
    let producers = body.producers();
    // The node that takes the row, and the stack and the matrix that identify the larger product.
    let of_row = |node: &Node| {
        let (MatMul([false, _]), [row, matrix]) = (node.op.downcast()?, &*node.inputs) else {
            return None;
        };
        let pick = *producers.get(&row.id())?;
        let takes_row = pick.op.downcast() == Some(&Gather(Along::ROWS));
        let is_thin = matches!(dims(row), &[rows, _] if rows <= ENOUGH_TERMS / 4);
        let fits = |steps: usize| steps.saturating_mul(bytes(&node.outputs[0])) <= MAX_BYTES;
        (takes_row
            && is_thin
            && node.is_plain()
            && pick.is_plain()
            && dims(matrix).len() == 2
            && matches!(dims(&pick.inputs[0]), &[steps, _, _] if fits(steps)))
        .then(|| (pick, (pick.inputs[0].id(), matrix.id(), node.op.clone())))
    };
    let mut counts = HashMap::<_, usize>::new();
    body.nodes.iter().filter_map(of_row).for_each(|(_, key)| *counts.entry(key).or_default() += 1);

    let (mut stacked, mut nodes) = (HashMap::new(), Vec::new());
    for node in &body.nodes {
        let Some((pick, key)) =
            of_row(node).filter(|(pick, key)| counts[key] >= dims(&pick.inputs[0])[0].max(2))
        else {
            nodes.push(node.clone());
            continue;
        };
        let (stack, product) = (&pick.inputs[0], &node.outputs[0]);
        let all = stacked.entry(key).or_insert_with(|| {
            let shape = product.spec_unchecked().shape.stacked(Some(dims(stack)[0]));
            let all = Tensor::unknown(TensorSpec::of(product.dtype(), shape));
            let inputs = [stack.clone(), node.inputs[1].clone()].into();
            nodes.push(Node { inputs, outputs: all.clone().into(), ..node.clone() });
            all
        });
        let inputs = [all.clone(), pick.inputs[1].clone()].into();
        nodes.push(Node { inputs, outputs: node.outputs.clone(), ..pick.clone() });
    }
    body.with_nodes(nodes)
}

/// Fuses a product with the addition that is its only use, so that it accumulates into the other
/// term.
pub(super) fn accumulate(body: Body) -> Body {
    let (products, may_wait) = (lone_products(&body), body.may_wait());
    body.replacing(|node| {
        let is_product =
            |x: &Tensor| products.contains_key(&x.id()) && may_wait(x, &node.outputs[0]);
        let side = (0..2).rfind(|&side| adds_alike(node) && is_product(&node.inputs[side]))?;
        let (product, transpose) = products[&node.inputs[side].id()];
        let op = OpRef::BuiltIn(Arc::new(AddProduct(MatMul(transpose))));
        let inputs = product.inputs.iter().chain([&node.inputs[1 - side]]).cloned().collect();
        Some(vec![Node::checked(op, product.origin, inputs, node.outputs.clone())])
    })
}

#[cfg(test)]
mod tests {
    use super::super::testing::{after, names};
    use super::*;
    use crate as tf;

    fn transposing(a: &Tensor, b: &Tensor, [first, second]: [bool; 2]) -> Tensor {
        matmul_with(a, b, MatMulOptions::default().transpose_a(first).transpose_b(second))
    }

    #[test]
    fn columns_that_nothing_uses_are_not_computed() {
        let split = |axis, used: &'static [usize]| {
            names(&after(skip_unused_columns, [&[6, 4], &[6, 4]], |x| {
                let parts =
                    tf::split_sizes(transposing(&x[0], &x[1], [false, true]), [1, 2, 3], axis);
                used.iter().map(|&index| parts[index].clone()).collect()
            }))
        };
        assert_eq!(split(1, &[1]), "Slice MatMul");
        assert_eq!(split(1, &[0, 2]), "MatMul Split");
        assert_eq!(split(0, &[1]), "MatMul Split");
    }

    #[test]
    fn thin_terms_are_stacked_until_they_are_thick() {
        let products = |rows: usize, steps: i32| {
            let nodes = after(stack_thin_terms, [&[rows, 3], &[rows, 5], &[3, 5]], |x| {
                let term =
                    |step| transposing(&tf::sin(&x[0] * step), &(&x[1] + step), [true, false]);
                vec![(0..steps).fold(x[2].clone(), |sum, step| sum + term(step))]
            });
            names(&nodes).matches("MatMul").count()
        };
        assert_eq!([products(4, 9), products(64, 20), products(200, 3)], [1, 3, 3]);
    }

    #[test]
    fn terms_of_other_heights_and_partial_sums_in_use_are_kept() {
        let nodes = after(stack_thin_terms, [&[4, 3], &[4, 3], &[2, 3]], |x| {
            let term = |i: usize, j: usize| transposing(&x[i], &x[j], [true, false]);
            let partial = term(0, 1) + term(1, 0);
            vec![&partial + term(2, 2) + term(0, 0), partial]
        });
        assert_eq!(names(&nodes).matches("MatMul").count(), 3);
    }

    #[test]
    fn the_rows_of_a_stack_are_multiplied_at_once_if_all_are_wanted() {
        let products = |rows: i32| {
            let nodes = after(stack_rows, [&[4, 2, 3], &[3, 5]], |x| {
                (0..rows).rev().map(|row| tf::matmul(tf::gather(&x[0], row, 0), &x[1])).collect()
            });
            names(&nodes).matches("MatMul").count()
        };
        assert_eq!([products(4), products(3)], [1, 3]);
    }

    #[test]
    fn the_rows_of_a_stack_stay_apart_if_their_products_are_large() {
        let nodes = after(stack_rows, [&[20, 16, 1], &[1, 16_000]], |x| {
            let product = |row| tf::matmul(tf::gather(&x[0], row, 0), &x[1]);
            (0..20).map(|row| tf::reduce_max(product(row), 1)).collect()
        });
        assert_eq!(names(&nodes).matches("MatMul").count(), 20);
    }

    #[test]
    fn a_product_accumulates_only_in_its_own_shape() {
        let nodes = after(accumulate, [&[2, 3], &[3, 3], &[3]], |x| {
            let sum = tf::matmul(&x[0], &x[1]) + &x[0];
            vec![tf::matmul(sum, &x[1]) + &x[2], x[0].clone()]
        });
        assert_eq!(names(&nodes), "AddProduct MatMul Add");
    }
}
