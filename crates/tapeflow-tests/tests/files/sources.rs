//! Loading from memory.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tapeflow::data::RecordReader;
use tapeflow::io::{self, Format, NamedTensors, Source};
use tapeflow::saved_model::{Predictor, SavedModel};
use tapeflow::{Checkpoint, CheckpointReader, Graph, Module, Session};

use crate::prelude::*;
use crate::{fixture, listing, scratch};

/// Every file under `folder`, by its path from there.
fn files_of(folder: impl AsRef<Path>) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for name in listing(&folder) {
        let (path, name) = (folder.as_ref().join(&name), PathBuf::from(name));
        if path.is_dir() {
            files.extend(files_of(path).into_iter().map(|(rest, bytes)| (name.join(rest), bytes)));
        } else {
            files.insert(name, fs::read(path).unwrap());
        }
    }
    files
}

/// A fixture in memory, under its own name.
fn fetched(name: &str) -> Source {
    match fixture(name) {
        folder if folder.is_dir() => Source::folder(name, files_of(folder)).unwrap(),
        file => Source::file(name, fs::read(file).unwrap()),
    }
}

fn call(model: &SavedModel, signature: &str, x: impl tf::IntoTensor) -> Result<Tensor> {
    model.signature(signature)?.call([("x", x)])?.remove("y")
}

#[track_caller]
fn assert_same(found: &NamedTensors, expected: &NamedTensors) {
    assert!(found.names().eq(expected.names()) && found.names().len() > 0);
    for (name, tensor) in expected {
        assert_eq!(found[name].spec().unwrap(), tensor.spec().unwrap());
        assert!(tf::reduce_all(tf::equal(&found[name], tensor), ..).scalar::<bool>().unwrap());
    }
}

#[test]
fn an_embedded_model_runs_with_its_assets_and_is_trained_and_saved() -> Result<()> {
    macro_rules! embedded {
        ($($name:literal),*) => {
            [$(($name, include_bytes!(concat!("../../fixtures/module/", $name)).as_slice())),*]
        };
    }
    let files = embedded![
        "saved_model.pb",
        "assets/words.txt",
        "variables/variables.index",
        "variables/variables.data-00000-of-00001"
    ];
    for name in ["model", "", ".", "../up", "/no/such/folder"] {
        let (model, folder) = (SavedModel::load(Source::folder(name, files)?)?, scratch());
        assert_is(call(&model, "lookup", ["two", "ten"])?, [2, -1]);
        let (w, tape) = (&model.trainable_variables()[0], GradientTape::new());
        w.assign_sub(0.1 * tape.gradient(call(&model, "serving_default", [1, 2])?, w)?)?;
        model.check_save(&folder).and(model.save(&folder))?;

        let tuned = SavedModel::load(&folder)?;
        assert_is(call(&tuned, "serving_default", [1, 2])?, [1.5, 6.0]);
        assert_is(call(&tuned, "lookup", ["two", "ten"])?, [2, -1]);
    }
    Ok(())
}

#[test]
fn a_model_from_memory_is_saved_as_the_same_files_as_from_the_disk() -> Result<()> {
    for name in ["module", "keras_2", "version_1_model"] {
        let (from_memory, from_disk) = (scratch(), scratch());
        SavedModel::load(fetched(name))?.save(&from_memory)?;
        SavedModel::load(fixture(name))?.save(&from_disk)?;
        let mut places = files_of(fixture(name));
        places.remove(Path::new("fingerprint.pb"));
        assert!(files_of(&from_memory).keys().eq(places.keys()), "{name}");
        assert!(files_of(&from_memory) == files_of(&from_disk), "{name}");
    }
    Ok(())
}

#[test]
fn the_layers_of_keras_are_read_from_memory() -> Result<()> {
    let model = SavedModel::load(fetched("keras_2"))?;
    let serve = model.signature("serving_default")?;
    let [input, output] = [serve.inputs().next(), serve.outputs().next()].map(|x| x.unwrap().0);
    let mut predictor = Predictor::new(serve, output, &[(input, c([[1, 0]]))].into())?;
    assert!(predictor.use_training_mode(&model)?);
    assert_eq!(predictor.has_masks(), Some(false));
    Ok(())
}

#[test]
fn a_model_shares_the_bytes_of_its_graph_and_lets_go_of_its_weights() -> Result<()> {
    let shared = |(path, bytes): (PathBuf, Vec<u8>)| (path, Arc::<[u8]>::from(bytes));
    let files: BTreeMap<_, _> = files_of(fixture("module")).into_iter().map(shared).collect();
    let _model = SavedModel::load(Source::folder("model", files.clone())?)?;
    let owners = |name: &str| Arc::strong_count(&files[Path::new(name)]);
    assert_eq!(owners("saved_model.pb"), 2);
    assert_eq!(owners("variables/variables.data-00000-of-00001"), 1);
    Ok(())
}

#[test]
fn checkpoints_and_arrays_are_the_same_from_memory_as_from_the_disk() -> Result<()> {
    let checkpoints = ["run", "sliced", "version_1", "module"];
    for name in checkpoints.into_iter().chain(["arrays.npz", "weights.safetensors"]) {
        assert_same(&io::read(fetched(name))?, &io::read(fixture(name))?);
    }
    let folder = scratch();
    io::write(folder.path().join("x.npy"), &[("x", [1, 2])].into())?;
    let bytes = fs::read(folder.path().join("x.npy")).unwrap();
    assert_is(&io::read(Source::file("y.npy", bytes.clone()))?["y"], [1, 2]);
    assert_is(&Format::Npy.read(Source::file("unnamed", bytes))?["unnamed"], [1, 2]);
    Ok(())
}

#[test]
fn sharded_safetensors_are_read_from_memory() -> Result<()> {
    let folder = scratch();
    io::write(folder.path().join("1-of-2.safetensors"), &[("a", 1)].into())?;
    io::write(folder.path().join("2-of-2.safetensors"), &[("b", 2)].into())?;
    let index = r#"{"weight_map": {"a": "1-of-2.safetensors", "b": "./2-of-2.safetensors"}}"#;
    let mut files = files_of(&folder);
    files.insert("model.safetensors.index.json".into(), index.into());
    assert_same(&io::read(Source::folder("model", files)?)?, &[("a", 1), ("b", 2)].into());
    Ok(())
}

#[test]
fn a_checkpoint_and_a_session_are_restored_from_memory() -> Result<()> {
    let (from_memory, from_disk, run) = (v([0, 0]), v([1, 1]), fetched("run"));
    Checkpoint::new().track("w", &from_memory).restore(&run)?;
    Checkpoint::new().track("w", &from_disk).restore(fixture("run"))?;
    assert_is(&from_memory, &from_disk);
    assert_eq!(CheckpointReader::open(run)?.prefix(), Path::new("run/ckpt-3"));

    let graph = Graph::import(fetched("version_1/model.ckpt.meta"))?;
    let session = Session::new(&graph);
    session.restore(fetched("version_1"))?;
    assert_is(session.run(graph.tensor("w:0")?, &[])?, 3);
    Ok(())
}

#[test]
fn a_frozen_graph_and_records_are_the_same_from_memory_as_from_the_disk() -> Result<()> {
    let graphs = [Graph::import(fetched("frozen.pb"))?, Graph::import(fixture("frozen.pb"))?];
    assert_eq!(graphs[0].to_string(), graphs[1].to_string());

    let name = "records/gzip.tfrecord";
    let records = |reader: RecordReader| reader.collect::<Result<Vec<_>>>();
    assert_eq!(
        records(RecordReader::open(fetched(name))?)?,
        records(RecordReader::open(fixture(name))?)?
    );
    Ok(())
}

#[test]
fn a_missing_file_is_named_and_not_looked_for_on_the_disk() -> Result<()> {
    for (missing, message) in [
        ("saved_model.pb", "there is no SavedModel at"),
        ("variables/variables.index", "variables.index\" is missing"),
        ("variables/variables.data-00000-of-00001", "variables.data-00000-of-00001"),
        ("assets/words.txt", "words.txt"),
    ] {
        let mut files = files_of(fixture("module"));
        files.remove(Path::new(missing));
        // The folder of this name on the disk has the file.
        let model = SavedModel::load(Source::folder(fixture("module"), files)?);
        let answer = model.and_then(|model| call(&model, "lookup", ["one"]));
        assert_fails(answer, ErrorKind::NotFound, message);
    }
    let model = SavedModel::load(fetched("reads_elsewhere"))?;
    assert_fails(call(&model, "serving_default", ["one"]), ErrorKind::Io, "outside the model's");
    Ok(())
}

#[test]
fn damaged_bytes_get_the_error_that_a_damaged_file_gets() -> Result<()> {
    let damages: [fn(&mut Vec<u8>); 2] = [|bytes| bytes.truncate(9), |bytes| bytes[1] ^= 0xff];
    let data = "variables/variables.data-00000-of-00001";
    for (name, damage) in
        [(data, 0), (data, 1), ("variables/variables.index", 1), ("saved_model.pb", 0)]
    {
        let (mut files, scratch) = (files_of(fixture("module")), scratch());
        let folder = scratch.path().canonicalize().unwrap();
        damages[damage](files.get_mut(Path::new(name)).unwrap());
        for (name, bytes) in &files {
            fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            fs::write(folder.join(name), bytes).unwrap();
        }
        let message = SavedModel::load(&folder).unwrap_err().to_string();
        assert_fails(
            SavedModel::load(Source::folder(folder, files)?),
            ErrorKind::Damaged,
            &message,
        );
    }
    for name in ["a.npy", "a.npz", "a.safetensors"] {
        assert_fails(io::read(Source::file(name, b"not arrays")), ErrorKind::Damaged, name);
    }
    assert_fails(Graph::import(Source::file("a.pb", [0xff; 3])), ErrorKind::Damaged, "a.pb");
    assert_fails(SavedModel::load(fetched("arrays.npz")), ErrorKind::Damaged, "arrays.npz");
    assert_fails(
        SavedModel::load(Source::file("a.keras", [])),
        ErrorKind::Unsupported,
        "keras::Model",
    );
    Ok(())
}

#[test]
fn a_folder_refuses_a_path_that_leads_out_of_it_or_comes_twice() {
    for path in ["assets/../../notes", "/notes", "assets/", ""] {
        let source = Source::folder("model", [(path, b"")]);
        assert_fails(source, ErrorKind::InvalidArgument, "not the path of a file inside");
    }
    let twice = Source::folder("model", [("a/b", b""), ("./a//b", b"")]);
    assert_fails(twice, ErrorKind::InvalidArgument, "given twice");
}

#[test]
fn every_type_of_path_is_a_source() -> Result<()> {
    fn by_value(path: impl AsRef<Path>) -> Result<NamedTensors> {
        io::read(path)
    }
    fn by_reference<P: AsRef<Path> + ?Sized>(path: &P) -> Result<NamedTensors> {
        io::read(path)
    }
    let path = fixture("weights.safetensors");
    let (text, expected) = (path.to_str().unwrap(), io::read(&path)?);
    for found in [
        io::read(text),
        io::read(text.to_owned()),
        io::read(OsStr::new(text)),
        io::read(path.as_path()),
        io::read(Cow::from(&path)),
        by_value(&path),
        by_reference(text),
    ] {
        assert_same(&found?, &expected);
    }
    Ok(())
}

#[test]
fn a_temporary_folder_lasts_until_its_files_are_read() -> Result<()> {
    let folder = scratch();
    SavedModel::load(fixture("module"))?.save(&folder)?;
    assert_is(call(&SavedModel::load(folder)?, "lookup", ["two"])?, [2]);
    Ok(())
}
