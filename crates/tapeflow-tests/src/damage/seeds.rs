//! The files to start from.

use std::fs;

use prost::Message;
use tapeflow_formats::keras_archive;
use tapeflow_formats::proto::{FunctionDef, SavedModel};

use super::Files;
use crate::{fixture, scratch};

/// A family of files, which has a fuzz target.
#[derive(Debug, Clone, Copy)]
pub enum Target {
    /// The index, the shards and the list of a folder's checkpoints.
    Checkpoint,
    /// npy, npz and safetensors.
    Arrays,
    /// TFRecord files of examples.
    Records,
    /// SavedModels and bare graphs.
    Model,
    /// What a served model is sent: images, sound, records, lines of CSV and patterns.
    Requests,
    /// Keras's own files.
    Keras,
}

impl Target {
    /// Each, with the name of its fuzz target.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Checkpoint, "checkpoint"),
        (Self::Arrays, "arrays"),
        (Self::Records, "records"),
        (Self::Model, "model"),
        (Self::Requests, "requests"),
        (Self::Keras, "keras"),
    ];

    /// The fixtures of the family.
    pub fn seeds(self) -> Vec<Files> {
        match self {
            Self::Checkpoint => {
                ["dtypes/ckpt", "sliced/ckpt", "run/ckpt-3", "version_1/model.ckpt"]
                    .map(checkpoint)
                    .into()
            }
            Self::Arrays => {
                let folder = scratch();
                tapeflow::io::write(folder.path().join("a.npy"), &[("a", [[1.5, 2.0]])].into())
                    .unwrap();
                vec![
                    Files::read(folder.path()),
                    file("a.npz", "arrays.npz"),
                    file("a.safetensors", "weights.safetensors"),
                ]
            }
            Self::Records => ["plain", "gzip", "zlib"]
                .map(|name| file("a.tfrecord", &format!("records/{name}.tfrecord")))
                .into(),
            Self::Model => {
                let models = ["module", "keras_2", "version_1_model"]
                    .map(|name| Files::read(&fixture(name)));
                let mut meta = file("graph.meta", "version_1/model.ckpt.meta");
                meta.0.extend(checkpoint("version_1/model.ckpt").0);
                models
                    .into_iter()
                    .chain([
                        meta,
                        file("graph.pb", "frozen.pb"),
                        file("graph.pbtxt", "frozen.pbtxt"),
                    ])
                    .collect()
            }
            Self::Keras => {
                let members =
                    keras_archive::unzip(fs::File::open(fixture("keras/three.keras")).unwrap())
                        .unwrap();
                let member = |name: &'static str| Some((name, members.get(name)?.clone()));
                let unzipped = Files(super::NAMES.into_iter().filter_map(member).collect());
                vec![unzipped, file("a.keras", "keras/three.keras"), file("a.h5", "keras/two.h5")]
            }
            Self::Requests => {
                let samples = fs::read_dir(fixture("samples")).unwrap();
                let mut names: Vec<_> = samples.map(|own| own.unwrap().file_name()).collect();
                names.sort();
                names
                    .iter()
                    .map(|name| file("sample", &format!("samples/{}", name.display())))
                    .collect()
            }
        }
    }
}

impl Files {
    /// Drops the parts of a SavedModel that are never read, where damage would be wasted.
    #[must_use]
    pub fn trimmed(mut self) -> Self {
        if let Some(bytes) = self.0.get_mut("saved_model.pb")
            && let Ok(mut model) = SavedModel::decode(&bytes[..])
        {
            for meta in model.meta_graphs.iter_mut().filter(|meta| meta.object_graph.is_some()) {
                let graph = meta.graph.get_or_insert_default();
                graph.nodes.retain(|node| node.op == "Const");
                let is_saver = |function: &FunctionDef| {
                    function.signature.as_ref().is_some_and(|own| own.name.contains("__traced_"))
                };
                graph
                    .library
                    .get_or_insert_default()
                    .functions
                    .retain(|function| !is_saver(function));
            }
            *bytes = model.encode_to_vec();
        }
        self
    }
}

fn file(name: &'static str, source: &str) -> Files {
    Files([(name, fs::read(fixture(source)).unwrap())].into())
}

fn checkpoint(prefix: &str) -> Files {
    let renamed = |name: &'static str| {
        Some((name, fs::read(fixture(&format!("{prefix}{}", name.strip_prefix("ckpt")?))).ok()?))
    };
    let list = (
        "checkpoint",
        b"model_checkpoint_path: \"ckpt\"\nlast_preserved_timestamp: 1.5\n".to_vec(),
    );
    Files(super::NAMES.into_iter().filter_map(renamed).chain([list]).collect())
}
