//! A write changes only what is its own, and whether it can be done is known before.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tapeflow::data::{Compression, RecordReader, RecordWriter};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Checkpoint, CheckpointManager, CheckpointReader, Module, io};

use crate::prelude::*;
use crate::{fixture, listing, scratch};

fn module() -> Result<SavedModel> {
    SavedModel::load(fixture("module"))
}

fn first_weight(path: impl AsRef<Path>) -> Result<Tensor> {
    Ok(SavedModel::load(path)?.variables()[0].value())
}

fn mode(path: impl AsRef<Path>) -> u32 {
    path.as_ref().metadata().unwrap().mode() & 0o7777
}

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn the_other_files_of_a_models_folder_never_leave_it_during_a_save() -> Result<()> {
    let (path, model, is_done) = (scratch(), module()?, AtomicBool::new(false));
    model.save(&path)?;
    let notes: Vec<_> = (0..500).map(|i| path.path().join(format!("note-{i}.txt"))).collect();
    notes.iter().for_each(|note| fs::write(note, "mine").unwrap());
    let was_absent = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut looks = notes.iter().cycle().take_while(|_| !is_done.load(Relaxed));
            looks.any(|note| !note.exists())
        });
        let saved = (0..7).try_for_each(|_| {
            Exporter::new(&v(1)).save(&path).and(model.save(&path)).and(model.save(&path))
        });
        is_done.store(true, Relaxed);
        saved.map(|()| watcher.join().unwrap())
    })?;
    assert!(!was_absent);
    Ok(())
}

#[test]
fn saving_a_model_in_place_deletes_no_file_that_it_did_not_write() -> Result<()> {
    let (folder, model) = (scratch(), module()?);
    let path = folder.path();
    model.save(path)?;
    let own = [
        "debug/notes.txt",
        "variables/best.index",
        "variables/variables.data-00000-of-00002",
        "assets/notes.txt",
        "assets.extra/warmup",
        "saved_model.pbtxt",
    ];
    for file in own.map(|file| path.join(file)) {
        fs::create_dir_all(file.parent().unwrap()).and(fs::write(file, "mine")).unwrap();
    }
    let are_kept = || own.map(|file| fs::read(path.join(file)).is_ok_and(|text| text == b"mine"));
    model.save(path)?;
    assert_eq!(are_kept(), [true; 6]);

    // Another model takes the old one's place, and only what describes that one goes.
    fs::copy(fixture("module/fingerprint.pb"), path.join("fingerprint.pb")).unwrap();
    Exporter::new(&v(7)).save(path)?;
    assert_eq!(are_kept(), [true; 6]);
    assert_eq!(listing(path.join("assets")), ["notes.txt", "words.txt"]);
    assert_eq!(
        listing(path),
        ["assets", "assets.extra", "debug", "saved_model.pb", "saved_model.pbtxt", "variables"]
    );
    assert_is(first_weight(path)?, 7);
    Ok(())
}

#[test]
fn a_models_folder_stays_itself_and_keeps_its_permissions() -> Result<()> {
    let (folder, model) = (scratch(), module()?);
    let (path, identity) = (folder.path().join("."), folder.path().metadata().unwrap().ino());
    fs::create_dir(path.join("lost+found")).unwrap();
    model.check_save(&path).and(model.save_new(&path))?;
    let private = [
        ("", 0o710),
        ("variables", 0o700),
        ("saved_model.pb", 0o640),
        ("variables/variables.index", 0o600),
        ("variables/variables.data-00000-of-00001", 0o400),
    ];
    private.iter().for_each(|&(name, own)| set_mode(path.join(name), own));
    model.save(&path)?;
    Exporter::new(&v(7)).save(&path)?;
    assert_eq!(private.map(|(name, _)| (name, mode(path.join(name)))), private);
    assert_eq!(path.metadata().unwrap().ino(), identity);
    Ok(())
}

#[test]
fn a_model_made_of_links_is_saved_without_changing_what_they_lead_to() -> Result<()> {
    let (folder, model) = (scratch(), module()?);
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    model.save(&first).and(model.save(&second))?;
    let before = first_weight(&first)?;
    for name in ["variables/variables.index", "variables/variables.data-00000-of-00001"] {
        fs::remove_file(second.join(name))
            .and(symlink(first.join(name), second.join(name)))
            .unwrap();
    }
    model.variables()[0].assign(9).and(model.save(&second))?;
    assert_is(first_weight(&second)?, 9);

    fs::remove_dir_all(second.join("variables")).unwrap();
    symlink(first.join("variables"), second.join("variables")).unwrap();
    assert_fails(model.check_save(&second), ErrorKind::Io, "is a link");
    assert_fails(model.save(&second), ErrorKind::Io, "is a link");
    assert_is(first_weight(&first)?, before);
    Ok(())
}

#[test]
fn a_path_can_be_saved_to_just_if_check_save_accepts_it() -> Result<()> {
    let (folder, model) = (scratch(), module()?);
    let at = |name: &str| folder.path().join(name);
    for (link, target) in [("link", "not-made-yet"), ("deep", "a/b/c"), ("circle", "circle")] {
        symlink(target, at(link)).unwrap();
    }
    fs::write(at("file"), "mine").and(fs::create_dir_all(at("locked/own"))).unwrap();
    set_mode(at("locked"), 0o555);
    // Root may write anywhere.
    let is_root = at("file").metadata().unwrap().uid() == 0;
    let long = "n".repeat(300);
    for (name, is_possible) in [
        ("link", true),
        ("deep/model", true),
        ("new/and/nested/", true),
        ("locked/own", true),
        ("locked/new", is_root),
        ("circle", false),
        ("file", false),
        ("file/model", false),
        ("missing/../model", false),
        (&long, false),
        (&format!("newer/{long}/model"), false),
    ] {
        let before = listing(&folder);
        assert_eq!(model.check_save(at(name)).is_ok(), is_possible, "{name}");
        assert_eq!(listing(&folder), before);
        assert_eq!(model.save(at(name)).is_ok(), is_possible, "{name}");
        assert_eq!(SavedModel::load(at(name)).is_ok(), is_possible, "{name}");
    }
    assert!(at("link").is_symlink() && at("a/b/c/model").is_dir());
    assert_fails(model.check_save(""), ErrorKind::InvalidArgument, "empty");
    set_mode(at("locked"), 0o755);
    Ok(())
}

#[test]
fn whether_a_file_or_a_checkpoint_can_be_written_is_known_before() -> Result<()> {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    fs::write(at("file"), "mine").and(fs::create_dir(at("run"))).unwrap();
    fs::write(at("run/checkpoint"), "my notes").unwrap();
    std::process::Command::new("mkfifo").arg(at("pipe")).status().unwrap();
    for name in ["file/a", "pipe", "run", &"n".repeat(300)] {
        assert!(io::check_write(at(name)).is_err(), "{name}");
        assert!(io::Format::Npz.write(at(name), &[("x", 1)].into()).is_err(), "{name}");
        assert!(CheckpointManager::new(at(name)).check_save().is_err(), "{name}");
    }
    io::check_write(at("new/a.npz")).and(CheckpointManager::new(at("new/run")).check_save())?;
    let keeps_none = CheckpointManager::new(at("new")).max_to_keep(0);
    assert_fails(keeps_none.check_save(), ErrorKind::InvalidArgument, "at least one");
    assert_eq!(listing(&folder), ["file", "pipe", "run"]);
    Ok(())
}

#[test]
fn a_file_is_written_through_a_link_and_keeps_its_permissions() -> Result<()> {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    let names = ["a.npz", "a.tfrecord", "k.index", "k.data-00000-of-00001"];
    names.iter().for_each(|name| symlink(format!("store/{name}"), at(name)).unwrap());
    for value in [1, 2] {
        io::write(at("a.npz"), &[("x", value)].into())?;
        io::write(at("k"), &[("x", value)].into())?;
        let mut records = RecordWriter::create(at("a.tfrecord"), Compression::None)?;
        records.write(&[value as u8]).and(records.finish())?;
        if value == 1 {
            names.iter().for_each(|name| set_mode(at(name), 0o600));
        }
    }
    assert!(names.iter().all(|name| at(name).is_symlink() && mode(at(name)) == 0o600));
    assert_is(&io::read(at("store/a.npz"))?["x"], 2);
    assert_is(&io::read(at("store/k"))?["x"], 2);
    assert_eq!(RecordReader::open(at("store/a.tfrecord"))?.next().unwrap()?, [2]);
    assert_eq!((listing(&folder).len(), listing(at("store")).len()), (5, 4));
    Ok(())
}

#[test]
fn a_checkpoint_replaces_no_file_of_another_program() -> Result<()> {
    let (folder, checkpoint) = (scratch(), Checkpoint::new().track("w", v(1)));
    let at = |name: &str| folder.path().join(name);
    let others = ["checkpoint", "k.data-00000-of-00002", "k.data-00001-of-00003", "search.index"];
    others.iter().for_each(|name| fs::write(at(name), "mine").unwrap());
    checkpoint.write(at("k")).and(checkpoint.write(at("k")))?;
    assert_fails(checkpoint.write(at("search")), ErrorKind::Io, "no checkpoint's index");
    assert_fails(checkpoint.save(at("k")), ErrorKind::Damaged, "not understood");
    assert!(others.iter().all(|name| fs::read(at(name)).unwrap() == b"mine"));
    assert_eq!(listing(&folder).len(), others.len() + 2);

    // A checkpoint that is damaged is still one.
    fs::write(at("k.index"), "cut").unwrap();
    checkpoint.write(at("k")).and(CheckpointReader::open(at("k")).map(drop))
}

#[test]
fn what_the_released_version_wrote_counts_as_ours() -> Result<()> {
    let folder = scratch();
    let mut copy = std::process::Command::new("cp");
    copy.arg("-R").arg(fixture("released/a199446/.")).arg(folder.path()).status().unwrap();
    let [run, model] = ["checkpoints", "exported"].map(|name| folder.path().join(name));

    let manager = CheckpointManager::new(&run).max_to_keep(1);
    manager.check_save().and(manager.save(&Checkpoint::new().track("w", v(1))))?;
    assert_eq!(listing(&run), ["checkpoint", "ckpt-2.data-00000-of-00001", "ckpt-2.index"]);

    SavedModel::load(&model)?.save(&model).and(Exporter::new(&v(7)).save(&model))?;
    assert_is(first_weight(&model)?, 7);
    assert_eq!(listing(&model), ["saved_model.pb", "variables"]);
    assert_eq!(listing(model.join("variables")).len(), 2);
    Ok(())
}
