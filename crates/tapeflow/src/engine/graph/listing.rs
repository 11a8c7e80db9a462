//! Graphs as text.

use std::fmt;

use super::{Body, Node};
use crate::engine::control::Control;
use crate::engine::tensor::{IdMap, IdSet};
use crate::{Tensor, Variable};

/// Numbers the tensors as they are defined.
#[derive(Default)]
pub(super) struct Listing(IdMap<usize>);

impl Listing {
    fn define(&mut self, tensors: &[Tensor]) -> String {
        let define = |tensor: &Tensor| {
            let number = self.0.len();
            let number = self.0.entry(tensor.id()).or_insert(number);
            match Variable::of_handle(tensor) {
                Some(_) => format!("%{number}: variable"),
                None if tensor.is_opaque() => format!("%{number}"),
                None => format!("%{number}: {}", tensor.spec_unchecked()),
            }
        };
        tensors.iter().map(define).collect::<Vec<_>>().join(", ")
    }

    fn mention(&self, tensors: &[Tensor]) -> String {
        let mention =
            |tensor: &Tensor| match (self.0.get(&tensor.id()), Variable::of_handle(tensor)) {
                (Some(number), _) => format!("%{number}"),
                (None, Some(variable)) => format!("{:?}", variable.name()),
                (None, None) if matches!(tensor.dims(), Ok([])) => tensor.to_string(),
                (None, None) => format!("constant {}", tensor.spec_unchecked()),
            };
        tensors.iter().map(mention).collect::<Vec<_>>().join(", ")
    }

    /// One line for each node, with the bodies of branches and loops indented under it.
    pub(super) fn nodes(
        &mut self,
        nodes: &[Node],
        results: &[Tensor],
        f: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        // A branch or a loop is shown without the residuals that no gradient reads.
        let used: IdSet =
            nodes.iter().flat_map(|node| &*node.inputs).chain(results).map(Tensor::id).collect();
        for mut node in nodes.iter().cloned() {
            node.narrow(|is_asked, x| is_asked || used.contains(&x.id()), |_| false);
            let inputs = self.mention(&node.inputs);
            write!(f, "  {} = {}({inputs})", self.define(&node.outputs), node.op.name())?;
            if !node.after.is_empty() {
                write!(f, " after {}", self.mention(&node.after))?;
            }
            let name = node.name.as_ref().map_or(String::new(), |name| format!("{name:?} "));
            writeln!(f, "  // {name}{}", node.origin.described(node.op.name()))?;
            for body in node.op.downcast::<Control>().map_or(&[][..], |control| control.bodies()) {
                body.to_string().lines().try_for_each(|line| writeln!(f, "    {line}"))?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut listing = Listing::default();
        writeln!(f, "({}) {{", listing.define(&self.parameters))?;
        listing.nodes(&self.nodes, &self.results, f)?;
        write!(f, "  return {}\n}}", listing.mention(&self.results))
    }
}
