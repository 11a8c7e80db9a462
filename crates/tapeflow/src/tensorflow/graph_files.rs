//! Graphs and sessions in TensorFlow's files.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::Path;

use tapeflow_formats::files;
use tapeflow_formats::proto::{GraphDef, Message, MetaGraphDef};

use crate::distribute::on_chief;
use crate::engine::context::check_deadline;
use crate::engine::error::{ensure, error};
use crate::files::{ToSource, from_file};
use crate::tensorflow::checkpoint::{SAVING, write_entries};
use crate::tensorflow::recognize::{self, GraphMessage};
use crate::tensorflow::{Binding, Imported, TableBinding, encoded, graph_def};
use crate::{CheckpointReader, Graph, Result, Session};

/// A node of the file that a [`Graph`] was imported from.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ImportedNode<'a> {
    /// The node's name.
    pub name: &'a str,
    /// The name of its op.
    pub op: &'a str,
    /// The tensors that it takes, and with a `^` the nodes that it runs after.
    pub inputs: &'a [String],
    /// Whether tapeflow has that op.
    pub is_supported: bool,
}

impl Graph {
    /// Reads a `GraphDef`, such as a frozen `.pb` or as text a `.pbtxt`, or else a `.meta` file.
    ///
    /// Its tensors and ops are found by their names, and any tensor can be fed. A node whose op
    /// tapeflow lacks is an error only in a run that needs it. The tensors below such a node, or
    /// below a placeholder of unknown rank, can be fed and fetched, but are failed ones in a
    /// formula.
    ///
    /// ```no_run
    /// # use tapeflow::{self as tf, Graph, Session};
    /// # let images = tf::constant(0.0);
    /// let graph = Graph::import("model.ckpt.meta")?;
    /// let session = Session::new(&graph);
    /// session.restore("model.ckpt")?;
    /// let (input, output) = (graph.tensor("images:0")?, graph.tensor("logits:0")?);
    /// let logits = session.run(output, &[(&input, &images)])?;
    /// # Ok::<(), tf::Error>(())
    /// ```
    pub fn import(source: impl ToSource) -> Result<Self> {
        let path = source.to_source().0;
        let (kind, bytes) = (recognize::graph(&path)?, recognize::read_message(&path, "GraphDef")?);
        let meta = match kind {
            GraphMessage::MetaGraphDef => MetaGraphDef::decode(bytes),
            GraphMessage::GraphDef => GraphDef::decode(bytes)
                .map(|graph| MetaGraphDef { graph: Some(graph), ..MetaGraphDef::default() }),
        };
        let meta = meta.map_err(|error| error!(Damaged, "{path:?} is not a graph: {error}"))?;
        ensure!(
            meta.graph.as_ref().is_some_and(|graph| !graph.nodes.is_empty()),
            Damaged,
            "{path:?} holds no nodes"
        );
        let graph = Self::new();
        let imported = graph
            .build(|| Imported::new(meta, &graph.0))
            .map_err(|error| error.within(format_args!("{path:?}")))?;
        check_deadline()?;
        graph.0.imported.get_or_init(|| Box::new(imported));
        Ok(graph)
    }

    /// The nodes of the file that this graph was imported from, if it was.
    pub fn imported_nodes(&self) -> impl Iterator<Item = ImportedNode<'_>> {
        let nodes = self.imported().into_iter().flat_map(Imported::nodes);
        nodes.map(|(node, is_supported)| ImportedNode {
            name: &node.name,
            op: &node.op,
            inputs: &node.inputs,
            is_supported,
        })
    }

    /// Writes the graph as a binary `GraphDef`, in which its ops and variables keep their names,
    /// and the op `init` gives the variables their first values.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.imported().map_or(Ok(()), Imported::check_whole)?;
        let contents = self.0.contents().clone();
        files::write_bytes(path.as_ref(), &encoded(&graph_def(&contents)?)?).map_err(from_file)
    }

    fn imported(&self) -> Option<&Imported> {
        (&**self.0.imported.get()? as &dyn Any).downcast_ref()
    }

    /// Each variable with its key in a checkpoint. An imported graph's saver gives the keys of the
    /// variables that came with it, and any other variable's key is its name.
    fn bindings(&self) -> Vec<Binding> {
        let imported = self.imported();
        let mut bindings = imported.and_then(|imported| imported.bindings.clone());
        let covered = bindings.as_ref().and(imported).map_or(0, |imported| imported.variable_count);
        let by_name = |variable: crate::Variable| {
            Binding::new(variable.clone(), variable.name().trim_end_matches(":0").to_owned())
        };
        bindings
            .get_or_insert_default()
            .extend(self.variables().into_iter().skip(covered).map(by_name));
        bindings.unwrap_or_default()
    }

    /// The mutable tables that a checkpoint holds. All the sessions of a graph share them.
    fn tables(&self) -> impl Iterator<Item = &TableBinding> {
        self.imported().into_iter().flat_map(|imported| &imported.tables)
    }
}

impl Session {
    /// Writes this session's values of its graph's variables as a checkpoint, with their names for
    /// keys, as TensorFlow 1's `Saver` does.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let mut entries = BTreeMap::new();
        self.scope(|| Binding::gather(&self.graph().bindings(), &mut entries))?;
        self.graph().tables().try_for_each(|table| table.gather(&mut entries))?;
        ensure!(!entries.is_empty(), InvalidArgument, "the graph has no variables to save");
        on_chief(SAVING, || write_entries(prefix.as_ref(), &entries))
    }

    /// Gives each of the graph's variables its value from such a checkpoint, or else fails and
    /// changes none. `source` is whatever [`CheckpointReader::open`] takes.
    pub fn restore(&self, source: impl ToSource) -> Result<()> {
        let reader = CheckpointReader::open(source)?;
        self.scope(|| Binding::restore(&self.graph().bindings(), &reader))?;
        self.graph().tables().try_for_each(|table| table.restore(&reader))
    }
}
