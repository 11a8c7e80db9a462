//! Finding the ops that can follow a batch one chunk at a time.

use super::super::sums::adds_alike;
use super::super::{bytes, dims};
use crate::Tensor;
use crate::engine::graph::Node;
use crate::engine::op::{Cut, Purity};
use crate::engine::tensor::{IdMap, IdSet};

/// Where a node goes.
pub(super) enum Place {
    /// It needs nothing from the region.
    Before,
    Inside(Cut),
    /// It needs the whole of something that the region computes in parts.
    After,
}

/// The ops that a cut spreads to, up to the next effect or until it holds too much memory.
pub(super) struct Region {
    pub(super) places: Vec<Place>,
    /// The number of equal parts into which every cut axis can be divided.
    pub(super) units: usize,
    /// How the parts of each value make the whole, as in [`Cut::outputs`].
    pub(super) values: IdMap<Option<usize>>,
}

impl Region {
    /// Starts from `cut` of the first of `nodes`.
    pub(super) fn grow<'a>(mut nodes: impl Iterator<Item = &'a Node>, cut: Cut) -> Self {
        let mut region = Self { places: Vec::new(), units: 0, values: IdMap::default() };
        let (mut late, mut held) = (IdSet::default(), Held::default());
        if let Some(seed) = nodes.next() {
            region.admit(seed, cut);
            held.note(seed, &region.places[0]);
        }
        let batch = region.units;
        for node in nodes.take_while(|node| node.op.purity() != Purity::Changes) {
            let is_late = node.inputs.iter().any(|input| late.contains(&input.id()));
            let is_early = node.inputs.iter().all(|input| !region.values.contains_key(&input.id()));
            if !is_late
                && is_early
                && let Some(cut) = cut_of_recomputation(node, batch)
            {
                region.admit(node, cut);
            } else if !is_late && is_early {
                region.places.push(Place::Before);
            } else if !is_late && let Some(cut) = region.cut_for(node) {
                region.admit(node, cut);
            } else {
                late.extend(node.outputs.iter().map(Tensor::id));
                region.places.push(Place::After);
            }
            held.note(node, &region.places[region.places.len() - 1]);
            if held.is_too_much() {
                break;
            }
        }
        region
    }

    /// How many of `nodes` come before the first inside that reads more of its weights than one unit
    /// of the batch has values, if the region does not start so.
    pub(super) fn light_part<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Option<usize> {
        let is_heavy = |(place, node): (&Place, &Node)| {
            let Place::Inside(cut) = place else { return false };
            let tensors = node.inputs.iter().chain(&*node.outputs);
            let (mut weights, mut values) = (0, 0);
            for (x, axis) in tensors.zip(cut.inputs.iter().chain(&*cut.outputs)) {
                *(if axis.is_some() { &mut values } else { &mut weights }) += bytes(x);
            }
            weights > values / self.units.max(1)
        };
        self.places.iter().zip(nodes).position(is_heavy).filter(|&len| len > 0)
    }

    fn admit(&mut self, node: &Node, cut: Cut) {
        self.units = self.units_with(node, &cut);
        self.values.extend(node.outputs.iter().map(Tensor::id).zip(cut.outputs.iter().copied()));
        self.places.push(Place::Inside(cut));
    }

    fn units_with(&self, node: &Node, cut: &Cut) -> usize {
        let tensors = node.inputs.iter().chain(&*node.outputs);
        let axes = cut.inputs.iter().chain(&*cut.outputs);
        tensors.zip(axes).filter_map(|(x, &axis)| Some(dims(x)[axis?])).fold(self.units, gcd)
    }

    /// The cut of `node` that agrees with how the region cuts the node's inputs.
    fn cut_for(&self, node: &Node) -> Option<Cut> {
        let made = |input: &Tensor| self.values.get(&input.id()).copied();
        if adds_alike(node) && node.inputs.iter().all(|input| made(input) == Some(None)) {
            return Some(Cut::new(&node.inputs, [], None));
        }
        let agrees = |cut: &Cut| {
            let mut inputs = node.inputs.iter().zip(&*cut.inputs);
            inputs.all(|(x, &axis)| made(x).is_none_or(|own| own.is_some() && own == axis))
        };
        let cut = node.cuts().into_iter().find(agrees)?;
        (self.units_with(node, &cut) > 1 && !is_large_sum(node, &cut)).then_some(cut)
    }
}

/// Counts the memory that a region keeps alive all at once: the values that are computed for it
/// beforehand, and the values that it computes for later ops. Without the region, these would come
/// and go one at a time.
#[derive(Default)]
struct Held {
    /// The values that have not been counted, with whether each is made inside.
    made: IdMap<bool>,
    total: usize,
    largest: usize,
}

impl Held {
    fn note(&mut self, node: &Node, place: &Place) {
        let is_inside = matches!(place, Place::Inside(_));
        if !matches!(place, Place::Before) {
            for input in &*node.inputs {
                if self
                    .made
                    .get(&input.id())
                    .is_some_and(|&made_inside| !(made_inside && is_inside))
                {
                    self.made.remove(&input.id());
                    self.total = self.total.saturating_add(bytes(input));
                }
            }
        }
        // Reading a variable takes no memory.
        if !matches!(place, Place::After) && node.op.purity() == Purity::Pure {
            self.made.extend(node.outputs.iter().map(|output| (output.id(), is_inside)));
            self.largest = node.outputs.iter().map(bytes).fold(self.largest, usize::max);
        }
    }

    fn is_too_much(&self) -> bool {
        self.total / 8 > self.largest.max(2 << 20)
    }
}

/// The cut that brings a recomputation into the region, if it starts from a tensor with the
/// region's `batch` size. A recomputation needs nothing from the region, but running it beforehand
/// would hold all the values that it exists to free.
fn cut_of_recomputation(node: &Node, batch: usize) -> Option<Cut> {
    let axis =
        node.is_barrier().then(|| dims(&node.outputs[0]).iter().position(|&n| n == batch))?;
    node.cuts().into_iter().nth(axis?)
}

/// Whether the op's output is a sum that is large compared with the inputs that are cut. Every
/// chunk would write the whole sum, so the op does better to wait for the whole batch.
fn is_large_sum(node: &Node, cut: &Cut) -> bool {
    const ALWAYS_SMALL: usize = 16 << 10;
    let parts = node.inputs.iter().zip(&*cut.inputs).filter(|(_, axis)| axis.is_some());
    let read: usize = parts.map(|(input, _)| bytes(input)).sum();
    cut.outputs[0].is_none() && bytes(&node.outputs[0]) > ALWAYS_SMALL.max(read / 3)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
