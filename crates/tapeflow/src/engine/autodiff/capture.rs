//! Detecting that code with its own gradient rule has used a watched value that is not among its
//! inputs. The rule would lose that value's gradient.

use std::rc::Rc;

use super::recorder::{Recorder, for_each_recording};
use super::records::Node;
use crate::engine::error::ensure;
use crate::{Result, Tensor};

pub(super) const CAPTURED: &str = "a watched tensor or variable is used that is not among its \
    inputs, and would lose its gradient; pass it in, or wrap it in `stop_gradient`";

/// For each tape, the nodes of the code's inputs, and how many nodes there were before it ran.
pub(crate) struct CaptureWatch(Vec<(Rc<Recorder>, Vec<Node>, usize)>);

impl CaptureWatch {
    pub(crate) fn new(given: &[Tensor]) -> Self {
        let mut tapes = Vec::new();
        for_each_recording(|recorder| {
            let log = recorder.log.borrow();
            let inputs = given.iter().filter_map(|input| log.node(input.id())).collect();
            tapes.push((recorder.clone(), inputs, log.node_count()));
            if let Some(tangents) = &recorder.tangents {
                tangents.borrow_mut().enclosed.push(given.iter().map(Tensor::id).collect());
            }
        });
        Self(tapes)
    }

    /// Fails if `outputs` depend on something that a tape follows, other than through the inputs.
    pub(crate) fn check(&self, outputs: &[Tensor]) -> Result<()> {
        let mut captured = false;
        for (recorder, inputs, start) in &self.0 {
            if let Some(tangents) = &recorder.tangents {
                let is_enclosed =
                    |id| tangents.borrow().enclosed.last().is_some_and(|own| own.contains(&id));
                let mut ids = outputs.iter().map(Tensor::id);
                captured |= ids.any(|id| recorder.tangent_of(id).is_some() && !is_enclosed(id));
            }
            let log = recorder.log.borrow();
            let fresh = outputs
                .iter()
                .filter_map(|output| log.node(output.id()))
                .filter(|node| !inputs.contains(node));
            let fresh: Vec<_> = fresh.collect();
            if !fresh.is_empty() {
                log.records_behind(fresh, |node, has_record| {
                    let is_inside = node >= *start && has_record;
                    captured |= !is_inside && !inputs.contains(&node);
                    is_inside
                });
            }
        }
        ensure!(!captured, NoGradient, "{CAPTURED}");
        Ok(())
    }
}

impl Drop for CaptureWatch {
    fn drop(&mut self) {
        let accumulators = self.0.iter().filter_map(|(recorder, ..)| recorder.tangents.as_ref());
        accumulators.for_each(|tangents| drop(tangents.borrow_mut().enclosed.pop()));
    }
}
