//! Loading a model that has no objects, as those of TensorFlow 1 have none: its signatures name the
//! tensors of one graph, whose saver says what is where in the checkpoint.

use std::sync::Arc;

use tapeflow_formats::proto::{self, AssetFileDef, Message, MetaGraphDef, SignatureDef};

use super::composite::dense_tensors;
use super::signature::{Deferred, defaults};
use super::{Contents, Folder, Signature};
use crate::engine::error::error;
use crate::tensorflow::info::TensorInfo;
use crate::tensorflow::shape_of;
use crate::tensorflow::{Binding, Callable, Library, Network, Port, Value, roles_in};
use crate::{CheckpointReader, Result, Tensor};

/// The signature that names the op to run after restoring.
const INIT_OP: &str = "__saved_model_init_op";
const TRAIN_OP: &str = "__saved_model_train_op";

struct View {
    library: Arc<Library>,
    network: Network,
    /// The tensors that take the paths of assets, and those paths.
    assets: Vec<(Port, Tensor)>,
}

pub(super) fn load(
    mut meta: MetaGraphDef,
    folder: &Folder,
    checkpoint: Option<&CheckpointReader>,
) -> Result<Contents> {
    let mut graph = meta.graph.take().unwrap_or_default();
    let library = Arc::new(Library::new(&mut graph, Some(folder.bounds.clone())));
    let network = Network::of_graph(graph.nodes, &library.definitions)?;
    let mut variables = library.declare_variables(&network, roles_in(&meta, false)?)?;
    let bindings = meta
        .saver
        .as_ref()
        .map(|saver| Binding::of_saver(&library, &network, saver))
        .transpose()?
        .unwrap_or_default();
    if !bindings.is_empty() {
        Binding::restore(&bindings, checkpoint.ok_or_else(|| folder.missing_checkpoint())?)?;
    }

    let tables = library.resources.restored_tables();
    for table in &tables {
        table.restore(checkpoint.ok_or_else(|| folder.missing_checkpoint())?)?;
        variables.extend(table.variables());
    }

    let asset = |asset: AssetFileDef| {
        Ok((network.port(&asset.tensor.unwrap_or_default().name)?, folder.asset(&asset.filename)))
    };
    let assets = assets(&meta)?.into_iter().map(asset).collect::<Result<_>>()?;
    let view = Arc::new(View { library, network, assets });
    // If the init op fails, the model still opens. But every signature then fails, since what the
    // op has left undone could change any answer.
    let initialized = view.initialize(&meta);
    let signature = |(name, definition): (String, SignatureDef)| {
        Ok((name.clone(), view.signature(name, definition, initialized.clone())?))
    };
    let signatures = meta
        .signatures
        .into_iter()
        .filter(|(name, _)| name != INIT_OP && name != TRAIN_OP)
        .map(signature)
        .collect::<Result<_>>()?;
    Ok(Contents { signatures, variables, bindings, tables, objects: None })
}

fn assets(meta: &MetaGraphDef) -> Result<Vec<AssetFileDef>> {
    let collection =
        meta.collections.get("saved_model_assets").and_then(|collection| collection.any.as_ref());
    let decode = |any: &proto::Any| {
        AssetFileDef::decode(any.value.clone()).map_err(|error| error!(Damaged, "{error}"))
    };
    match collection.filter(|_| meta.assets.is_empty()) {
        Some(collection) => collection.values.iter().map(decode).collect(),
        None => Ok(meta.assets.clone()),
    }
}

impl View {
    fn callable(&self, mut feeds: Vec<Port>, fetches: &[Port]) -> Result<Callable> {
        let assets: Vec<_> = self.assets.iter().filter(|(port, _)| !feeds.contains(port)).collect();
        feeds.extend(assets.iter().map(|(port, _)| port));
        let paths = assets.iter().map(|(_, path)| Value::from(path.clone())).collect();
        Callable::of_graph(&self.library, &self.network, &feeds, paths, fetches)
    }

    fn initialize(&self, meta: &MetaGraphDef) -> Result<()> {
        let in_collection = |name: &str| {
            Some(
                String::from_utf8_lossy(
                    meta.collections.get(name)?.nodes.as_ref()?.values.first()?,
                )
                .into_owned(),
            )
        };
        let in_signature = meta
            .signatures
            .get(INIT_OP)
            .and_then(|signature| Some(signature.outputs.get(INIT_OP)?.name.clone()));
        match in_signature
            .or_else(|| in_collection("saved_model_main_op"))
            .or_else(|| in_collection("legacy_init_op"))
        {
            Some(node) => self
                .callable(Vec::new(), &[self.network.port(&node)?.done()])?
                .values(Vec::new())
                .map(drop),
            None => Ok(()),
        }
    }

    fn signature(
        self: &Arc<Self>,
        name: String,
        definition: SignatureDef,
        initialized: Result<()>,
    ) -> Result<Signature> {
        let tensors = [&definition.inputs, &definition.outputs].map(dense_tensors);
        let info = |(name, info): &(String, proto::TensorInfo)| {
            (name.clone(), TensorInfo::new(info.dtype, info.shape.as_ref().and_then(shape_of)))
        };
        let [inputs, outputs] = tensors.each_ref().map(|all| all.iter().map(info).collect());
        let (defaults, view) = (defaults(Some(&definition))?, self.clone());
        let callable = Deferred::new(Box::new(move || {
            let port = |(_, info): &(String, proto::TensorInfo)| view.network.port(&info.name);
            let [feeds, fetches] =
                tensors.map(|all| all.iter().map(port).collect::<Result<Vec<_>>>());
            let callable = view.callable(feeds?, &fetches?)?;
            initialized.map_err(|error| error.within("the model's init op")).map(|()| callable)
        }));
        Ok(Signature { name, inputs, outputs, defaults, callable })
    }
}
