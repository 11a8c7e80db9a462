//! Writing a model of your own as a SavedModel.

mod graph_view;
mod object_view;
mod traced;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use tapeflow_formats::proto::{self, MetaGraphDef, MetaInfoDef, NodeDef, SavedObjectGraph};

use super::folder::{self, IfTaken};
use super::options::SERVE;
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::isolated;
use crate::engine::graph::{Body, Parameter};
use crate::engine::graph::{Subgraph, WireType};
use crate::files::NamedTensors;
use crate::tensorflow::checkpoint::{ObjectGraph, Slots, stored};
use crate::tensorflow::{Functions, encoded};
use crate::{IntoTensor, Module, Result, TensorSpec, Variable};
use traced::Traced;

/// Writes a module and some functions of it as a SavedModel, which TensorFlow's Python loaders of
/// versions 1 and 2 and its C++ loader all take. See the [module's example](super).
pub struct Exporter {
    objects: Result<ObjectGraph>,
    signatures: BTreeMap<String, Traced>,
    records_devices: bool,
}

impl Exporter {
    /// An exporter of the variables of `module`, which are saved under the names of its fields.
    pub fn new(module: &(impl Module + ?Sized)) -> Self {
        // The root of a model is not itself a variable.
        let objects = match module.as_variable() {
            Some(variable) => {
                ObjectGraph::of(&BTreeMap::from([("variable", variable)]), Slots::AsChildren)
            }
            None => ObjectGraph::of(&module, Slots::AsChildren),
        };
        Self { objects, signatures: BTreeMap::new(), records_devices: false }
    }

    /// Whether the file names the device of each variable, as TensorFlow's `SAVE_VARIABLE_DEVICES`
    /// has it do. By default it does not, and is the same from any device.
    #[must_use]
    pub fn variable_devices(self, records_devices: bool) -> Self {
        Self { records_devices, ..self }
    }

    /// Adds a signature, by tracing `body` now on tensors of the specs of `inputs`, where -1 is a
    /// size that callers choose. Every variable that it uses must be in the module.
    pub fn signature<Outputs, Name, Output>(
        mut self,
        name: impl Into<String>,
        inputs: impl IntoIterator<Item = (impl Into<String>, TensorSpec)>,
        body: impl FnOnce(&NamedTensors) -> Result<Outputs>,
    ) -> Result<Self>
    where
        Outputs: IntoIterator<Item = (Name, Output)>,
        Name: Into<String>,
        Output: IntoTensor,
    {
        let (name, inputs) = (name.into(), distinct(inputs, "inputs")?);
        ensure!(
            !self.signatures.contains_key(&name),
            InvalidArgument,
            "there are two signatures called {name:?}"
        );
        ensure!(
            !name.is_empty() && !name.starts_with("__saved_model"),
            InvalidArgument,
            "a signature cannot be called {name:?}"
        );
        inputs.values().try_for_each(|spec| spec.shape.check_limits())?;
        let trace = |tensors: Vec<_>| {
            let outputs = body(&inputs.keys().zip(tensors).collect())?;
            let outputs = distinct(
                outputs.into_iter().map(|(name, output)| (name, output.into_tensor())),
                "outputs",
            )?;
            ensure!(!outputs.is_empty(), InvalidArgument, "a signature has at least one output");
            Ok((outputs.values().cloned().collect(), outputs.into_keys().collect()))
        };
        let (body, outputs) =
            isolated(|| Body::trace(inputs.values().cloned().map(Parameter::Tensor), trace))?;
        let traced = self.bind(inputs.into_keys().collect(), outputs, body)?;
        self.signatures.insert(name, traced);
        Ok(self)
    }

    fn bind(&self, inputs: Vec<String>, outputs: Vec<String>, body: Body) -> Result<Traced> {
        let objects = self.objects.as_ref().map_err(Clone::clone)?;
        let nodes: crate::engine::tensor::IdMap<_> =
            objects.variables().map(|(node, _, variable)| (variable.id(), node as u32)).collect();
        let mut handles = body.captures();
        handles.retain(|capture| Variable::of_handle(capture).is_some());
        let node = |variable: &Variable| {
            let name = variable.name();
            nodes.get(&variable.id()).copied().ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "the variable {name:?} is used, but the exported module does not hold it"
                )
            })
        };
        let bound =
            handles.iter().filter_map(Variable::of_handle).map(node).collect::<Result<_>>()?;
        let body = body.with_extra_parameters(&handles);
        let [takes, gives] =
            [&body.parameters, &body.results].map(|all| all.iter().map(WireType::of).collect());
        Ok(Traced {
            inputs,
            outputs,
            function: Subgraph { body, inputs: takes, outputs: gives },
            bound,
        })
    }

    /// Writes the model with its variables' present values, to a `path` as
    /// [`SavedModel::save`](super::SavedModel::save) takes it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let objects = self.objects.as_ref().map_err(Clone::clone)?;
        let mut functions = Functions::default();
        let (mut meta, mut nodes, names) =
            graph_view::write(objects, &self.signatures, &mut functions)?;
        let mut graph = object_view::write(objects, &names, &self.signatures, &mut functions)?;
        if self.records_devices {
            record_devices(objects, &mut graph, &mut nodes);
        }
        meta.object_graph = Some(graph);
        let info = MetaInfoDef {
            tags: vec![SERVE.into()],
            // The loader of version 1 parses this, as Python's packages spell their versions.
            tensorflow_version: format!("2.22.0+tapeflow.{}", crate::VERSION),
            stripped_default_attrs: true,
        };
        let meta =
            MetaGraphDef { info: Some(info), graph: Some(functions.into_graph(nodes)), ..meta };
        let (definition, entries) = (
            encoded(&proto::SavedModel { schema_version: 1, meta_graphs: vec![meta] })?,
            objects.entries()?,
        );
        folder::write(path.as_ref(), &definition, &stored(&entries)?, None, IfTaken::Replace)
    }
}

/// Names each variable's device in both views.
fn record_devices(objects: &ObjectGraph, graph: &mut SavedObjectGraph, nodes: &mut [NodeDef]) {
    let mut devices = BTreeMap::new();
    for (object, _, variable) in objects.variables() {
        if let Some(saved) = &mut graph.nodes[object].variable {
            saved.device = variable.device().full_name();
            devices.insert(saved.name.clone(), saved.device.clone());
        }
    }
    nodes.iter_mut().for_each(|node| node.device = devices.remove(&node.name).unwrap_or_default());
}

fn distinct<T>(
    pairs: impl IntoIterator<Item = (impl Into<String>, T)>,
    what: &str,
) -> Result<BTreeMap<String, T>> {
    let mut map = BTreeMap::new();
    for (name, value) in pairs {
        let name = name.into();
        ensure!(
            !name.is_empty() && !map.contains_key(&name),
            InvalidArgument,
            "{name:?} is empty, or is the name of two {what}"
        );
        map.insert(name, value);
    }
    Ok(map)
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exporter")
            .field("signatures", &self.signatures.keys())
            .finish_non_exhaustive()
    }
}
