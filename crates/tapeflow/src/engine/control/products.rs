//! Taking a weight's gradient out of a backward loop.
//!
//! Each iteration would add a product `aᵀ · b` of few rows to it, and spend most of that time on
//! reading and writing the sum. One product of the stacked operands, after the loop, does not.

use super::draft::Draft;
use super::op::Gives;
use crate::engine::graph::Node;
use crate::engine::ops::AddN;
use crate::engine::ops::matmul::{MatMul, rows_of};
use crate::engine::tensor::IdMap;
use crate::linalg::{MatMulOptions, matmul_with};
use crate::{Result, Tensor, add_n};

/// A product with more rows than this spends little of its time on the sum.
const MAX_ROWS: usize = 128;

impl Draft {
    /// As [`apply`](Self::apply), for a loop whose first `sums` parts of the state are only added to.
    pub(super) fn apply_with_late_products(mut self, sums: usize) -> Result<Vec<Tensor>> {
        let step = &self.bodies[0];
        let (producers, uses) = (step.producers(), step.uses());
        let lone = |x: &Tensor| producers.get(&x.id()).copied().filter(|_| uses[&x.id()] == 1);
        let is_addition =
            |node: &&Node| node.op.downcast::<AddN>().is_some() && node.inputs.len() == 2;
        let is_thin = |node: &&Node| {
            let is_thin = |x: &Tensor| matches!(x.dims(), Ok(&[rows, _]) if rows <= MAX_ROWS);
            node.op.downcast() == Some(&MatMul([true, false])) && node.inputs.iter().all(is_thin)
        };

        let (mut results, mut places) = (step.results.clone(), IdMap::default());
        let (mut skipped, mut late) = (IdMap::<Tensor>::default(), Vec::new());
        for (sum, total) in step.results.iter().enumerate().take(sums) {
            let earlier = |node: &&Node| lone(&node.inputs[0]).filter(is_addition);
            let additions: Vec<_> =
                std::iter::successors(lone(total).filter(is_addition), earlier).collect();
            for addition in additions.into_iter().rev() {
                let Some(product) = lone(&addition.inputs[1]).filter(is_thin) else { continue };
                let before = &addition.inputs[0];
                skipped.insert(
                    addition.outputs[0].id(),
                    skipped.get(&before.id()).unwrap_or(before).clone(),
                );
                let mut place = |x: &Tensor| {
                    *places.entry(x.id()).or_insert_with(|| {
                        results.push(x.clone());
                        results.len() - 1
                    })
                };
                late.push((sum, [place(&product.inputs[0]), place(&product.inputs[1])]));
            }
        }

        self.gives.resize(results.len(), Gives::Stack);
        self.bodies[0] = step.with_results(results).with_replaced(&skipped);
        let mut outputs = self.apply()?;
        for (sum, operands) in late {
            let [a, b] = operands.map(|place| rows_of(outputs[place].clone()));
            outputs[sum] = add_n([
                outputs[sum].take(),
                matmul_with(a, b, MatMulOptions::default().transpose_a(true)),
            ]);
        }
        Ok(outputs)
    }
}
