//! The functions and the gradients that a file defines.

use std::collections::HashMap;
use std::sync::OnceLock;

use tapeflow_formats::proto::{AttrKind, FunctionDef, FunctionDefLibrary, NodeDef};

use super::gradients::{Capture, CustomGradient, Override};

pub(crate) struct Definitions {
    pub(super) functions: HashMap<String, FunctionDef>,
    /// For each function that has a gradient, the function that computes it.
    function_gradients: HashMap<String, String>,
    /// The function for each `_gradient_op_type`.
    pub(crate) registered_gradients: HashMap<String, String>,
    /// What the model's objects say of each registered gradient.
    pub(crate) custom_gradients: OnceLock<HashMap<String, CustomGradient>>,
}

impl Definitions {
    pub(super) fn new(library: FunctionDefLibrary) -> Self {
        let named = |own: FunctionDef| Some((own.signature.as_ref()?.name.clone(), own));
        let (gradients, registered) =
            (library.gradients.into_iter(), library.registered_gradients.into_iter());
        Self {
            functions: library.functions.into_iter().filter_map(named).collect(),
            function_gradients: gradients.map(|pair| (pair.function, pair.gradient)).collect(),
            registered_gradients: registered.map(|pair| (pair.op_type, pair.gradient)).collect(),
            custom_gradients: OnceLock::new(),
        }
    }

    /// What replaces the gradient of `node`, which is in `function`, if anything does.
    pub(super) fn gradient_of(&self, node: &NodeDef, function: Option<&str>) -> Option<Override> {
        if let Some(gradient) = self.function_gradients.get(&node.op) {
            return Some(Override::Function(gradient.clone()));
        }
        let asked = |node: &NodeDef| match node.attr("_gradient_op_type") {
            Some(AttrKind::Text(name)) => Some(String::from_utf8_lossy(name).into_owned()),
            _ => None,
        };
        // A call names the gradient that TensorFlow derived from the function itself.
        let name =
            asked(node).filter(|name| !name.starts_with("PartitionedCall") && *name != node.op)?;
        // A copy of a function has the nodes of the original, under the same names.
        let is_here = |host: &str| {
            let has_twin = |host: &[NodeDef]| {
                host.iter()
                    .any(|twin| twin.name == node.name && asked(twin).as_ref() == Some(&name))
            };
            function == Some(host)
                || function.is_some()
                    && self.functions.get(host).is_some_and(|host| has_twin(&host.nodes))
        };
        let is_at_hand = |capture: &Capture| match capture {
            Capture::Tensor { function, .. } => is_here(function),
            _ => true,
        };
        let stored = self.custom_gradients.get().and_then(|all| all.get(&name));
        Some(match stored.filter(|stored| stored.captures.iter().all(is_at_hand)) {
            Some(stored) => Override::Custom(stored.clone()),
            None => Override::Lost(name),
        })
    }
}
