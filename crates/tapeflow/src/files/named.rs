//! Tensors by their names.

use std::collections::{BTreeMap, btree_map};
use std::iter::Map;
use std::ops::Index;

use super::{RestoreReport, by_name};
use crate::engine::error::{ensure, error, some_of};
use crate::engine::graph::by_value;
use crate::engine::nest::{Filling, Leaf};
use crate::{IntoTensor, Module, Nest, Result, Tensor, Traceable, Variable};

/// Tensors in the order of their names: the arrays of a file, or what a signature takes or gives.
///
/// Make one with `collect` or `from`. Indexing panics on a name that is missing, as with a map;
/// [`get`](Self::get) gives an error that lists the names.
#[derive(Debug, Clone, Default)]
pub struct NamedTensors(BTreeMap<String, Tensor>);

impl NamedTensors {
    /// The present values of a module's variables, by their paths. They are of one moment, also
    /// while another thread trains.
    pub fn of(module: &(impl Module + ?Sized)) -> Result<Self> {
        let (paths, variables): (Vec<_>, Vec<_>) = module.named_variables().into_iter().unzip();
        let mut tensors = BTreeMap::new();
        for (path, value) in paths.into_iter().zip(Variable::read_together(&variables)?) {
            ensure!(
                !tensors.contains_key(&path),
                InvalidArgument,
                "two variables have the path {path:?}"
            );
            tensors.insert(path, value);
        }
        Ok(Self(tensors))
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.0.get(name).ok_or_else(|| {
            error!(NotFound, "nothing is called {name:?}; there are {}", some_of(self.names()))
        })
    }

    /// Adds a tensor, in place of any of that name.
    pub fn insert(&mut self, name: impl Into<String>, tensor: impl IntoTensor) {
        self.0.insert(name.into(), tensor.into_tensor());
    }

    /// Takes out the tensor called `name`.
    pub fn remove(&mut self, name: &str) -> Result<Tensor> {
        self.get(name).cloned().inspect(|_| _ = self.0.remove(name))
    }

    /// The names.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Each tensor after its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.into_iter()
    }

    /// Gives every variable of `module` its value from here, or else fails and changes none.
    ///
    /// A variable takes the tensor that is named by its path, with slashes or with dots, or by its
    /// key in a checkpoint, or else by its own name.
    pub fn assign_to(&self, module: &(impl Module + ?Sized)) -> Result<()> {
        self.assign(module, true).map(drop)
    }

    /// As [`assign_to`](Self::assign_to), leaving alone the variables that have no tensor here.
    pub fn assign_partial_to(&self, module: &(impl Module + ?Sized)) -> Result<RestoreReport> {
        self.assign(module, false)
    }

    fn assign(&self, module: &(impl Module + ?Sized), is_strict: bool) -> Result<RestoreReport> {
        ensure!(
            crate::executing_eagerly(),
            InvalidArgument,
            "a module cannot be filled inside a trace or `Graph::build`"
        );
        by_name(
            &module.named_variables(),
            self.names().collect(),
            &|name| self.get(name).cloned(),
            is_strict,
        )
    }
}

impl Index<&str> for NamedTensors {
    type Output = Tensor;

    #[track_caller]
    fn index(&self, name: &str) -> &Tensor {
        match self.get(name) {
            Ok(tensor) => tensor,
            Err(error) => panic!("{error}"),
        }
    }
}

impl<K: Into<String>, V: IntoTensor> FromIterator<(K, V)> for NamedTensors {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, tensor)| (name.into(), tensor.into_tensor())).collect())
    }
}

/// A map is what a tape, a session and [`Batches`](crate::data::Batches) give for named tensors.
impl From<BTreeMap<String, Tensor>> for NamedTensors {
    fn from(tensors: BTreeMap<String, Tensor>) -> Self {
        Self(tensors)
    }
}

impl<K: Into<String>, V: IntoTensor, const N: usize> From<[(K, V); N]> for NamedTensors {
    fn from(pairs: [(K, V); N]) -> Self {
        pairs.into_iter().collect()
    }
}

impl IntoIterator for NamedTensors {
    type Item = (String, Tensor);
    type IntoIter = btree_map::IntoIter<String, Tensor>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a NamedTensors {
    type Item = (&'a str, &'a Tensor);
    type IntoIter =
        Map<btree_map::Iter<'a, String, Tensor>, fn((&'a String, &'a Tensor)) -> Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter().map(|(name, tensor)| (name, tensor))
    }
}

impl Nest for NamedTensors {
    type Of<T: Filling> = BTreeMap<String, T>;

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
        self.0.map_leaves(convert)
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        self.0.visit_leaves(visit);
    }
}

by_value!([] NamedTensors);

impl Traceable for NamedTensors {
    type Values = Self;

    fn into_values(self) -> Self {
        self
    }

    fn flatten(&self, tensors: &mut Vec<Tensor>) {
        self.0.flatten(tensors);
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
        Self(self.0.refill(next))
    }

    fn describe(&self, layout: &mut String) {
        self.0.describe(layout);
    }
}
