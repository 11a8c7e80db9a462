//! Damaging the fixtures, and using what comes of it. The only right answers are a result and an
//! error, so whoever calls [`Files::exercise`] looks for a panic, an abort or a hang.

mod bytes;
mod descriptions;
mod exercise;
mod messages;
mod nodes;
mod seeds;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

pub use bytes::damage_bytes;
pub use fastrand::Rng;
use messages::{Field, Value};
pub use seeds::Target;

/// Every name that a file may have. Its place here is its tag when packed.
const NAMES: [&str; 23] = [
    "saved_model.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
    "assets/words.txt",
    "graph.pb",
    "graph.meta",
    "checkpoint",
    "ckpt.index",
    "ckpt.data-00000-of-00001",
    "ckpt.data-00000-of-00003",
    "ckpt.data-00001-of-00003",
    "ckpt.data-00002-of-00003",
    "a.npy",
    "a.npz",
    "a.safetensors",
    "a.tfrecord",
    "graph.pbtxt",
    "sample",
    "config.json",
    "metadata.json",
    "model.weights.h5",
    "a.keras",
    "a.h5",
];

/// The contents of a folder, by name.
#[derive(Debug, Clone, Default)]
pub struct Files(pub BTreeMap<&'static str, Vec<u8>>);

impl Files {
    /// Those of the files in `folder` that have a known name.
    pub fn read(folder: &Path) -> Self {
        Self(
            NAMES
                .into_iter()
                .filter_map(|name| Some((name, fs::read(folder.join(name)).ok()?)))
                .collect(),
        )
    }

    /// Puts the files in `folder`.
    pub fn write(&self, folder: &Path) {
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, bytes))
                .unwrap();
        }
    }

    /// As one string of bytes, which is what a fuzzer keeps.
    pub fn pack(&self) -> Vec<u8> {
        let field =
            |(tag, name)| Some(Field { tag, value: Value::Bytes(self.0.get(name)?.clone()) });
        messages::encode(&(1..).zip(NAMES).filter_map(field).collect::<Vec<_>>())
    }

    /// The reverse of [`pack`](Self::pack), for any bytes.
    pub fn unpack(bytes: &[u8]) -> Self {
        let file = |Field { tag, value }| match value {
            Value::Bytes(bytes) => Some((*NAMES.get(tag as usize - 1)?, bytes)),
            _ => None,
        };
        Self(messages::decode(bytes).into_iter().flatten().filter_map(file).collect())
    }

    /// Changes one file. A graph mostly stays a message, with one field changed or taken from
    /// `donor`, and Keras's description mostly stays JSON. Other files are left to `otherwise`.
    pub fn damage(&mut self, donor: &Self, rng: &mut Rng, otherwise: fn(&mut Vec<u8>, &mut Rng)) {
        if let Some(own) = self.0.get_mut("config.json").filter(|_| rng.u8(..4) > 0)
            && let Some(changed) =
                descriptions::damage(own, donor.0.get("config.json").unwrap_or(own), rng)
        {
            return *own = changed;
        }
        let graph = self
            .0
            .keys()
            .copied()
            .find(|name| name.ends_with(".pb") || name.ends_with(".meta"))
            .filter(|_| rng.u8(..16) > 0);
        let Some(name) = graph.or_else(|| rng.choice(self.0.keys().copied())) else { return };
        let own = &self.0[name];
        let donor = donor.0.get(name).unwrap_or(own);
        let in_a_node =
            (name == "saved_model.pb" && rng.u8(..4) > 0).then(|| nodes::damage(own, donor, rng));
        match in_a_node.flatten().or_else(|| graph.and_then(|_| messages::damage(own, donor, rng)))
        {
            Some(changed) => _ = self.0.insert(name, changed),
            None => _ = self.0.entry(name).and_modify(|bytes| otherwise(bytes, rng)),
        }
    }
}
