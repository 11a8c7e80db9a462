//! Takes each chunk of a batch through many ops before the next chunk starts.
//!
//! When each op is split among threads on its own, the threads wait for each other at every op,
//! small ops get one thread, and large values go out to memory and back. But most of a network,
//! forward and backward, treats the rows of a batch alike, or sums over them. Such a region of ops
//! becomes one op, in which each thread runs the whole region on a chunk that fits its cache.

mod cost;
mod op;
mod region;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use super::{bytes, combine, dims};
use crate::Tensor;
use crate::engine::graph::program::Program;
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Cut, OpRef};
use crate::engine::ops::broadcast::BroadcastTo;
use crate::engine::ops::conv::Conv2d;
use crate::engine::ops::elementwise::arithmetic;
use crate::engine::ops::matmul::MatMul;
use crate::engine::tensor::{IdMap, IdSet};
use cost::Choice;
use op::{Sharded, chunk_spec};
use region::{Place, Region};

pub(super) fn shard(body: Body, threads: usize) -> Body {
    shard_by(body, threads, |shard| cost::chunks(shard, threads))
}

fn shard_by(mut body: Body, threads: usize, chunks: impl Fn(&Shard) -> Option<Choice>) -> Body {
    /// Each attempt to grow a region visits all the nodes up to the next effect. This budget keeps
    /// the pass linear.
    const LOOKS_PER_NODE: usize = 16;
    let (mut uses, mut looks_left) = (body.uses(), LOOKS_PER_NODE * body.nodes.len());
    let is_broadcast = |node: &&Node| node.op.downcast::<BroadcastTo>().is_some();
    let broadcasts = body.nodes.iter().filter(is_broadcast);
    let mut broadcasts: IdMap<_> =
        broadcasts.map(|node| (node.outputs[0].id(), node.clone())).collect();
    let mut rest = VecDeque::from(std::mem::take(&mut body.nodes));
    let mut tried = IdSet::default();
    while let Some(first) = rest.front() {
        let seed = seed(first, threads).filter(|_| looks_left > 0);
        let Some(cut) = seed.filter(|_| !tried.contains(&first.outputs[0].id())) else {
            body.nodes.extend(rest.pop_front());
            continue;
        };
        let whole = Region::grow(rest.iter(), cut.clone());
        looks_left = looks_left.saturating_sub(whole.places.len());
        // The layers at the end of a network may be better off in larger chunks than the first.
        let light =
            whole.light_part(rest.iter()).map(|len| Region::grow(rest.iter().take(len), cut));
        let plan = |region: &Region| {
            let shard = Shard::new(region, rest.iter(), &broadcasts, &uses);
            chunks(&shard).map(|choice| (choice, shard))
        };
        let plans = light.iter().chain([&whole]).filter_map(|region| Some((region, plan(region)?)));
        let best = plans.max_by(|(_, (a, _)), (_, (b, _))| a.gain.total_cmp(&b.gain));
        tried.extend(best.as_ref().map_or(&whole, |(region, _)| region).values.keys());
        if let Some((region, (Choice { chunks, .. }, shard))) = best {
            region.values.keys().for_each(|id| _ = broadcasts.remove(id));
            shard.inputs.iter().for_each(|port| *uses.entry(port.whole.id()).or_default() += 1);
            let (mut before, mut after) = (Vec::new(), Vec::new());
            for (node, place) in rest.drain(..region.places.len()).zip(&region.places) {
                match place {
                    Place::Before => before.push(node),
                    Place::Inside(_) => {}
                    Place::After => after.push(node),
                }
            }
            let placed = before.into_iter().chain([shard.into_node(chunks, threads)]).chain(after);
            placed.rev().for_each(|node| rest.push_front(node));
        }
    }
    body.with_nodes(body.nodes.clone())
}

/// The cut from which a region may grow: the outermost cut of a product or a convolution that gives
/// each thread a part.
fn seed(node: &Node, threads: usize) -> Option<Cut> {
    let is_product =
        node.op.downcast::<MatMul>().is_some() || node.op.downcast::<Conv2d>().is_some();
    let is_long = |axis: usize| dims(&node.outputs[0])[axis] >= threads.max(2);
    let mut cuts = is_product.then(|| node.cuts())?.into_iter();
    cuts.find(|cut| cut.inputs.iter().any(Option::is_some) && cut.outputs[0].is_some_and(is_long))
}

/// A tensor that enters or leaves a region, and its axis as in a [`Cut`].
struct Port {
    whole: Tensor,
    axis: Option<usize>,
}

/// The nodes inside a region, and what joins them to the rest.
struct Shard {
    nodes: Vec<(Node, Cut)>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    units: usize,
}

impl Shard {
    /// One tensor may enter twice: whole, and cut. Any of the `broadcasts` that feeds the
    /// region is repeated inside it, for each chunk.
    fn new<'a>(
        region: &Region,
        candidates: impl Iterator<Item = &'a Node>,
        broadcasts: &IdMap<Node>,
        uses: &IdMap<usize>,
    ) -> Self {
        let is_made = |x: &Tensor| region.values.contains_key(&x.id());
        let (mut nodes, mut known) = (Vec::new(), HashSet::new());
        for (place, node) in region.places.iter().zip(candidates) {
            let Place::Inside(cut) = place else { continue };
            for (x, &axis) in node.inputs.iter().zip(&*cut.inputs).filter(|(x, _)| !is_made(x)) {
                if let Some((broadcast, axis)) = broadcasts.get(&x.id()).zip(axis)
                    && let Some(cut) = broadcast.cuts().get(axis)
                    && !broadcast.inputs.iter().any(is_made)
                    && known.insert((x.id(), Some(axis)))
                {
                    nodes.push((broadcast.clone(), cut.clone()));
                }
            }
            nodes.push((node.clone(), cut.clone()));
        }
        let (mut inputs, mut reads) = (Vec::new(), HashMap::<_, usize>::new());
        for (x, &axis) in nodes.iter().flat_map(|(node, cut)| node.inputs.iter().zip(&*cut.inputs))
        {
            *reads.entry((x.id(), axis)).or_default() += 1;
            if !is_made(x) && known.insert((x.id(), axis)) {
                inputs.push(Port { whole: x.clone(), axis });
            }
        }
        let made = nodes.iter().flat_map(|(node, cut)| node.outputs.iter().zip(&*cut.outputs));
        let outputs = made
            .filter(|&(x, &axis)| is_made(x) && uses.get(&x.id()) > reads.get(&(x.id(), axis)))
            .map(|(x, &axis)| Port { whole: x.clone(), axis })
            .collect();
        Self { nodes, inputs, outputs, units: region.units }
    }

    /// The region as a body for a chunk of `taken` units. If it `accumulates`, it takes each
    /// running sum as a further parameter, and adds to it.
    fn body(&self, taken: usize, accumulates: bool) -> Body {
        let mut parts = HashMap::new();
        let mut part = |x: &Tensor, axis: Option<usize>| {
            let spec = x.spec_unchecked();
            let spec = axis.map_or(spec.clone(), |axis| chunk_spec(spec, axis, taken, self.units));
            parts.entry((x.id(), axis)).or_insert_with(|| Tensor::unknown(spec)).clone()
        };
        let [mut parameters, mut results] = [&self.inputs, &self.outputs]
            .map(|ports| ports.iter().map(|port| part(&port.whole, port.axis)).collect::<Vec<_>>());
        let sums =
            self.outputs.iter().enumerate().filter(|(_, port)| accumulates && port.axis.is_none());
        let sums: IdMap<usize> = sums.map(|(index, port)| (port.whole.id(), index)).collect();

        let mut nodes = Vec::new();
        for (node, cut) in &self.nodes {
            let [inputs, outputs] = [(&node.inputs, &cut.inputs), (&node.outputs, &cut.outputs)]
                .map(|(all, axes)| {
                    all.iter().zip(&**axes).map(|(x, &axis)| part(x, axis)).collect()
                });
            nodes.push(Node { inputs, outputs, ..node.clone() });
            if let Some(&index) = sums.get(&node.outputs[0].id()) {
                let term = results[index].clone();
                let [before, after] =
                    [(); 2].map(|()| Tensor::unknown(term.spec_unchecked().clone()));
                let (add, inputs) =
                    (OpRef::Static(&arithmetic::Add), [before.clone(), term].into());
                nodes.push(Node::checked(add, node.origin, inputs, after.clone().into()));
                parameters.push(before);
                results[index] = after;
            }
        }
        Body::with_effects(&nodes, parameters, results)
    }

    fn into_node(self, chunks: usize, threads: usize) -> Node {
        /// If one set of sums for each chunk fits in this many bytes, each chunk gets its own lane,
        /// so that a fast thread can relieve a slow one.
        const SMALL_SUMS: usize = 1 << 20;
        let sums = self.outputs.iter().filter(|port| port.axis.is_none());
        let sums: usize = sums.map(|port| bytes(&port.whole)).sum();
        let mut lengths = vec![self.units / chunks, self.units.div_ceil(chunks)];
        lengths.dedup();
        let program = |taken| (taken, Program::schedule(&combine(self.body(taken, true))));
        let axes = |ports: &[Port]| ports.iter().map(|port| port.axis).collect();
        let op = Sharded {
            units: self.units,
            chunks,
            lanes: if sums * chunks <= SMALL_SUMS { chunks } else { threads.min(chunks) },
            inputs: axes(&self.inputs),
            outputs: axes(&self.outputs),
            specs: self.outputs.iter().map(|port| port.whole.spec_unchecked().clone()).collect(),
            programs: lengths.into_iter().map(program).collect(),
            plain: Program::schedule(&self.body(self.units, false)),
        };
        let [inputs, outputs] = [self.inputs, self.outputs]
            .map(|ports| ports.into_iter().map(|port| port.whole).collect());
        Node::checked(OpRef::Opaque(Arc::new(op)), self.nodes[0].0.origin, inputs, outputs)
    }
}

#[cfg(test)]
mod tests {
    use super::super::sums::add_dense_terms;
    use super::super::testing::{after, names};
    use super::*;
    use crate::nn::{self, Mask, Padding};
    use crate::{self as tf, GradientTape};

    fn in_chunks(chunks: usize) -> impl FnOnce(Body) -> Body {
        move |body| {
            shard_by(add_dense_terms(body), 2, |shard| {
                Some(Choice { chunks: chunks.min(shard.units), gain: shard.nodes.len() as f64 })
            })
        }
    }

    /// The loss of `network`, and its gradient for every input.
    fn step(x: &[Tensor], network: impl FnOnce() -> Tensor) -> Vec<Tensor> {
        let tape = GradientTape::new();
        tape.watch(x);
        let loss = tf::reduce_sum(tf::square(network()), ..);
        [tape.gradient(&loss, x).unwrap(), vec![loss]].concat()
    }

    #[test]
    fn a_convolutional_step_is_one_region_even_in_uneven_chunks() {
        let nodes = after(in_chunks(3), [&[7, 6, 6, 2], &[3, 3, 2, 4], &[4], &[36, 5]], |x| {
            step(x, || {
                let maps = nn::relu(nn::conv2d(&x[0], &x[1], [1, 1], Padding::Same) + &x[2]);
                let pooled = nn::max_pool2d(maps, [2, 2], [2, 2], Padding::Valid);
                nn::softmax(tf::matmul(tf::reshape(pooled, [7, -1]), &x[3]), -1)
            })
        });
        assert_eq!(names(&nodes), "Sharded");
    }

    #[test]
    fn a_cut_follows_its_axis_through_transposes_and_reshapes() {
        let nodes = after(in_chunks(2), [&[4, 5, 6], &[6, 12], &[4]], |x| {
            step(x, || {
                let qkv = tf::reshape(tf::matmul(&x[0], &x[1]), [4, 5, 3, 2, 2]);
                let qkv = tf::unstack(tf::transpose(qkv, [2, 0, 3, 1, 4]), 3, 0);
                let heads = nn::attention(&qkv[0], &qkv[1], &qkv[2], Mask::Causal);
                let mixed = tf::reshape(tf::transpose(heads, [0, 2, 1, 3]), [20, 4]);
                nn::layer_norm(mixed, &x[2], &x[2], 1e-3)
            })
        });
        assert_eq!(names(&nodes), "Reshape Sharded");
    }

    #[test]
    fn what_mixes_the_rows_waits_for_all_of_them() {
        let nodes = after(in_chunks(2), [&[6, 6], &[6, 6]], |x| {
            let y = tf::matmul(&x[0], &x[0]);
            let centred = &y - tf::reduce_mean(&y, 0);
            vec![tf::sin(tf::matmul(centred, &x[1])), tf::reduce_sum(&y, 0) * tf::cos(y)]
        });
        assert_eq!(names(&nodes), "Sharded Mean Sub Mul Sharded");
    }

    #[test]
    fn nothing_moves_across_an_effect() {
        let count = tf::Variable::new(0).unwrap();
        let nodes = after(in_chunks(2), [&[4, 4]], |x| {
            let y = tf::matmul(&x[0], &x[0]);
            count.assign_add(1).unwrap();
            vec![tf::sin(y)]
        });
        assert_eq!(names(&nodes), "Sharded AssignAdd Sin");
    }

    #[test]
    fn only_a_batch_that_outweighs_its_weights_is_cut() {
        let is_cut = |batch: usize, width: usize| {
            let nodes = after(
                |body| shard(body, 2),
                [&[batch, width], &[width, width]],
                |x| {
                    vec![tf::reduce_sum(
                        (0..6).fold(x[0].clone(), |y, _| tf::tanh(tf::matmul(y, &x[1]))),
                        1,
                    )]
                },
            );
            names(&nodes).contains("Sharded")
        };
        assert_eq!([is_cut(4096, 16), is_cut(8, 16), is_cut(8, 512)], [true, false, false]);
    }
}
