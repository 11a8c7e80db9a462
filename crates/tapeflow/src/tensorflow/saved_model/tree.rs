//! A loaded model's variables, as a module whose parts are named as its objects were.

use crate::tensorflow::checkpoint::path_of;
use crate::{Module, Variable};

/// Deeper than this, the rest of a path is one name, so that no walk runs out of stack.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub(super) struct Tree {
    variable: Option<Variable>,
    children: Vec<(String, Tree)>,
}

impl Tree {
    pub(super) fn of(variables: &[(String, Variable)]) -> Self {
        let mut root = Self::default();
        for (key, variable) in variables {
            let mut path: Vec<_> = path_of(key).collect();
            if path.len() > MAX_DEPTH {
                let rest = path.split_off(MAX_DEPTH).join("/");
                path.push(rest);
            }
            let leaf = path.into_iter().fold(&mut root, Self::child);
            leaf.variable = Some(variable.clone());
        }
        root
    }

    fn child(&mut self, name: String) -> &mut Self {
        let place = self.children.iter().rposition(|(own, _)| *own == name).unwrap_or_else(|| {
            self.children.push((name, Self::default()));
            self.children.len() - 1
        });
        &mut self.children[place].1
    }
}

impl Module for Tree {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        // In TensorFlow 1 a variable's name may lead on to others, as `w` does to `w/Adam`. An
        // object is a variable or has parts, so then the variable is one of the parts.
        self.variable
            .iter()
            .filter(|_| !self.children.is_empty())
            .for_each(|variable| visit("value", variable));
        self.children.iter().for_each(|(name, child)| visit(name, child));
    }

    fn as_variable(&self) -> Option<&Variable> {
        self.variable.as_ref().filter(|_| self.children.is_empty())
    }
}
