//! Which ops keep rows apart. Most say so themselves, by their cuts.

use super::probe::{Kind, Probe};
use crate::engine::graph::Node;
use crate::engine::ops::cumulative::{Cumsum, CumulativeLogsumexp};
use crate::engine::ops::gather::{Along, Gather};
use crate::engine::ops::slice::{Slice, SliceUpdate};
use crate::engine::ops::slicing::Slicing;
use crate::{Tensor, TensorSpec};

/// What a node takes and gives in a batch of `count` rows.
pub(super) struct Application {
    pub(super) count: usize,
    pub(super) inputs: Vec<Tensor>,
    pub(super) outputs: Vec<TensorSpec>,
}

/// A node whose outputs are not computed.
pub(super) struct Case<'a> {
    pub(super) node: &'a Node,
    pub(super) inputs: &'a [Probe],
    pub(super) applications: &'a [Application],
}

impl Case<'_> {
    /// The kind of an `output`, unless it may mix rows or depend on their number.
    pub(super) fn kind(&self, output: usize) -> Option<Kind> {
        let shapes = self.applications.iter().map(|own| own.outputs[output].shape.known());
        let shapes = shapes.collect::<Option<Vec<_>>>()?;
        if self.inputs.iter().all(|input| input.kind == Kind::Shared) {
            return Some(Kind::Shared);
        }
        if let Some(kind) = self.passed_on(output) {
            return Some(kind);
        }
        // The shapes show which axis must hold the rows. It remains to show that the op keeps them
        // apart along it.
        let axis = self.growing_axis(&shapes)?;
        let per_row = shapes[0][axis] / self.applications[0].count;
        if shapes[0].contains(&0) {
            return Some(Kind::Rows { axis, runs: 1 });
        }
        let mut runs = self.inputs.iter().filter_map(|input| match input.kind {
            Kind::Rows { runs, .. } if !input.tensors[0].dims().ok()?.contains(&0) => Some(runs),
            _ => None,
        });
        let first = runs.next().unwrap_or(1);
        let runs = match self.node.op.name() {
            "Reshape" => self.runs_after_reshape(&shapes[0][..axis])?,
            _ if runs.all(|other| other == first) && self.keeps_rows(output, axis) => first,
            _ => return None,
        };
        per_row.is_multiple_of(runs).then_some(Kind::Rows { axis, runs })
    }

    /// The kind of an output that is an input, or that only says that a check has passed.
    fn passed_on(&self, output: usize) -> Option<Kind> {
        let holds = |input: &Probe| {
            let is_true = |condition: &Tensor| condition.scalar().unwrap_or(false);
            input.kind != Kind::Counted || input.tensors.iter().all(is_true)
        };
        let is_copy =
            |own: &Application| *own.inputs[output].spec_unchecked() == own.outputs[output];
        match self.node.op.name() {
            "Assert" => holds(&self.inputs[0]).then_some(Kind::Shared),
            "Require" if !holds(&self.inputs[1]) => None,
            "Require" | "Barrier" => Some(self.inputs[0].kind),
            _ => (self.node.op.may_be_identity() && self.applications.iter().all(is_copy))
                .then(|| self.inputs[output].kind),
        }
        .filter(|kind| *kind != Kind::Counted)
    }

    /// The one axis whose size differs between the batches, if it is a multiple of their rows.
    fn growing_axis(&self, shapes: &[&[usize]]) -> Option<usize> {
        let first = shapes[0];
        let differs = |&axis: &usize| shapes.iter().any(|dims| dims.get(axis) != first.get(axis));
        let [axis] = (0..first.len()).filter(differs).collect::<Vec<_>>()[..] else { return None };
        let per_row = first[axis] / self.applications[0].count;
        let is_multiple = |(dims, own): (&&[usize], &Application)| {
            dims.len() == first.len() && dims[axis] == per_row * own.count
        };
        shapes.iter().zip(self.applications).all(is_multiple).then_some(axis)
    }

    /// A reshape keeps the order of the elements, and so the number of runs in all.
    fn runs_after_reshape(&self, outer: &[usize]) -> Option<usize> {
        let Kind::Rows { axis, runs } = self.inputs[0].kind else { return None };
        let all = runs * self.inputs[0].tensors[0].dims().ok()?[..axis].iter().product::<usize>();
        let outside: usize = outer.iter().product();
        all.is_multiple_of(outside).then_some(all / outside)
    }

    /// Whether each row's part of the `output`, along `axis`, comes from its own part of the inputs.
    fn keeps_rows(&self, output: usize, axis: usize) -> bool {
        let (op, inputs) = (&self.node.op, self.inputs);
        let is_shared = |input: &Probe| input.kind == Kind::Shared;
        let rest_is_shared = inputs[1..].iter().all(is_shared);
        let rank = |input: usize| inputs[input].tensors[0].spec_unchecked().shape.rank();
        let stays = inputs[0].axis() == Some(axis) && rest_is_shared;
        if let Some(&Gather(along)) = op.downcast() {
            return self.gathers_rows(along);
        }
        if let Some(Slice(slicing)) = op.downcast() {
            return inputs[0].axis().is_some_and(|own| self.slices_rows(slicing, [own, axis]));
        }
        if let Some(SliceUpdate(slicing)) = op.downcast() {
            return self.updates_rows(slicing, axis);
        }
        if let Some(&Cumsum(along)) = op.downcast() {
            return stays && along != axis;
        }
        if let Some(&CumulativeLogsumexp(along)) = op.downcast() {
            return stays && along != axis;
        }
        match op.name() {
            "LookupTableFind" | "Bitcast" => stays,
            // If the rows' axis had been the one that is searched, no axis would grow.
            "ArgMax" | "ArgMin" => inputs[0].axis().is_some(),
            "TopK" | "FFT" | "IFFT" => stays && axis + 1 < rank(0),
            // The elements of a list in a loop lie along the first axis.
            "ResizeRows" => stays && axis > 0,
            "Scatter" => {
                inputs[0].axis() == Some(axis)
                    && axis > 0
                    && is_shared(&inputs[1])
                    && inputs[2].axis() == Some(axis - 1 + rank(1))
            }
            // Its other inputs are the output's sizes.
            "BroadcastTo" => inputs[0].kind != Kind::Counted && self.has_cut(output, axis),
            _ => inputs.iter().all(|own| own.kind != Kind::Counted) && self.has_cut(output, axis),
        }
    }

    fn has_cut(&self, output: usize, axis: usize) -> bool {
        let axes: Vec<_> = self.inputs.iter().map(Probe::axis).collect();
        self.applications.iter().all(|Application { inputs, outputs, .. }| {
            let cuts = self.node.op.cuts(inputs, outputs).unwrap_or_default();
            cuts.iter().any(|cut| *cut.inputs == *axes && cut.outputs[output] == Some(axis))
        })
    }

    fn gathers_rows(&self, Along { axis, batch_dims }: Along) -> bool {
        match (self.inputs[0].kind, self.inputs[1].kind) {
            (Kind::Shared, Kind::Rows { axis: own, .. }) => own >= batch_dims,
            (Kind::Rows { axis: own, .. }, Kind::Shared) => own >= batch_dims && own != axis,
            (array @ Kind::Rows { axis: own, .. }, indices) => own < batch_dims && array == indices,
            _ => false,
        }
    }

    /// Whether the values go into a slice that has all the rows along `axis`.
    fn updates_rows(&self, slicing: &Slicing, axis: usize) -> bool {
        let fills = |own: &Application| {
            let part = slicing.bound(&own.inputs).and_then(|it| it.shape(own.inputs[0].shape()?));
            part.is_ok_and(|part| part == own.inputs[1].spec_unchecked().shape)
        };
        self.inputs[0].axis() == Some(axis)
            && self.applications.iter().all(fills)
            && self.inputs[1].axis().is_some_and(|own| self.slices_rows(slicing, [axis, own]))
    }

    /// Whether a slice keeps the rows whole, from the first of `axes` to the second, and otherwise
    /// starts at the same place in every batch.
    fn slices_rows(&self, slicing: &Slicing, axes: [usize; 2]) -> bool {
        let is_whole = |own: &Application| {
            let bound = slicing.bound(&own.inputs).ok()?;
            let mut whole = bound.whole_axes(own.inputs[0].dims().ok()?).ok()?;
            Some(whole.any(|pair| pair == axes))
        };
        slicing.bounds(self.inputs).first().is_none_or(|starts| starts.kind == Kind::Shared)
            && self.applications.iter().all(|own| is_whole(own) == Some(true))
    }
}
