//! What loading a model gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Signature;
use super::objects::Objects;
use crate::Variable;
use crate::tensorflow::{Binding, TableBinding};

/// The parts of a model, whether they were loaded from its objects or from its graph.
pub(super) struct Contents {
    pub(super) signatures: BTreeMap<String, Signature>,
    pub(super) variables: Vec<(String, Variable)>,
    pub(super) bindings: Vec<Binding>,
    pub(super) tables: Vec<TableBinding>,
    /// Only a model of TensorFlow 2 has these.
    pub(super) objects: Option<Arc<Objects>>,
}
