use std::collections::BTreeMap;
use std::fs;
use std::rc::Rc;

use tapeflow::optimizers::{Adam, Optimizer, Sgd};
use tapeflow::{Checkpoint, CheckpointManager, CheckpointReader, Module};

use crate::prelude::*;
use crate::{fixture, handover, listing, scratch};

/// The keys, with `§` for the suffix of a variable's.
fn keys(path: impl AsRef<std::path::Path>) -> Vec<String> {
    let reader = CheckpointReader::open(path).unwrap();
    reader.keys().map(|key| key.replace("/.ATTRIBUTES/VARIABLE_VALUE", "§")).collect()
}

fn key(path: &str) -> String {
    format!("{path}/.ATTRIBUTES/VARIABLE_VALUE")
}

const GRAPH: &str = "_CHECKPOINTABLE_OBJECT_GRAPH";

#[test]
fn keys_follow_the_objects_and_escape_their_names() -> Result<()> {
    #[derive(Module)]
    struct Model {
        w: Variable,
        l: Vec<Variable>,
        d: BTreeMap<&'static str, Variable>,
        n: Variable,
        #[module(skip)]
        _plain: Tensor,
    }
    let n = Variable::builder(4).trainable(false).build()?;
    let model = Model { w: v(1), l: vec![v(2)], d: [("a/b.c", v(3))].into(), n, _plain: c(5) };
    let folder = scratch();
    Checkpoint::new().track("model", &model).write(folder.path().join("k"))?;

    assert_eq!(
        keys(folder.path()),
        [GRAPH, "model/d/a.Sb..c§", "model/l/0§", "model/n§", "model/w§"]
    );
    assert_eq!(listing(&folder), ["k.data-00000-of-00001", "k.index"]);
    Ok(())
}

#[test]
fn saving_numbers_the_files_and_counts_in_them() -> Result<()> {
    let (folder, checkpoint) = (scratch(), Checkpoint::new().track("w", v(1)));
    assert_eq!(checkpoint.save(folder.path().join("k"))?, folder.path().join("k-1"));
    assert_eq!(listing(&folder), ["checkpoint", "k-1.data-00000-of-00001", "k-1.index"]);

    let resumed = Checkpoint::new().track("w", v(0));
    resumed.restore(&folder)?;
    assert_eq!(resumed.save(folder.path().join("k"))?, folder.path().join("k-2"));
    assert_eq!(CheckpointReader::open(&folder)?.tensor(&key("save_counter"))?.scalar::<i64>()?, 2);
    Ok(())
}

#[test]
fn a_shared_variable_is_stored_once_and_restored_by_any_path() -> Result<()> {
    let (folder, shared) = (scratch(), v(7));
    let holder = |variable: &Variable| BTreeMap::from([("w", variable.clone())]);
    Checkpoint::new()
        .track("a", holder(&shared))
        .track("z", &shared)
        .track("b", &shared)
        .write(folder.path().join("k"))?;
    assert_eq!(keys(&folder), [GRAPH, "b§"]);

    let (first, second) = (v(0), v(0));
    Checkpoint::new().track("z", &first).restore(&folder)?;
    Checkpoint::new().track("a", holder(&second)).restore(&folder)?;
    assert_is(tf::stack([&first, &second], 0), [7, 7]);
    Ok(())
}

#[test]
fn one_variable_cannot_take_two_values() -> Result<()> {
    let (folder, tied) = (scratch(), v(0));
    Checkpoint::new().track("a", v(1)).track("b", v(2)).write(folder.path().join("k"))?;
    assert_fails(
        Checkpoint::new().track("a", &tied).track("b", &tied).restore(&folder),
        ErrorKind::InvalidArgument,
        "has two",
    );
    Ok(())
}

#[test]
fn a_module_may_hold_itself() -> Result<()> {
    struct Ring(Variable, std::rc::Weak<Ring>);
    impl Module for Ring {
        fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
            visit("w", &self.0);
            visit("next", &self.1.upgrade());
        }
    }
    let (folder, ring) = (scratch(), Rc::new_cyclic(|own| Ring(v(3), own.clone())));
    Checkpoint::new().track("ring", &ring).write(folder.path().join("k"))?;
    assert_eq!(keys(&folder), [GRAPH, "ring/w§"]);
    assert_eq!(ring.variables().len(), 1);
    Ok(())
}

#[test]
fn slots_are_kept_under_their_variables() -> Result<()> {
    let ((prefix, _guard), w) = (handover("adam/ckpt"), v([1, 2]));
    let adam = Adam::new(std::slice::from_ref(&w), 0.1)?;
    adam.apply(&[2 * &w])?;
    let saved = Checkpoint::new().track("w", &w).track("opt", &adam).save(prefix)?;

    // TensorFlow's own checkpoint of the same objects.
    assert_eq!(keys(saved), keys(fixture("run")));
    assert!(keys(fixture("run")).contains(&"w/.OPTIMIZER_SLOT/opt/m§".to_owned()));
    let without_weights = Checkpoint::new().track("opt", &adam).write(scratch().path().join("k"));
    assert_fails(without_weights, ErrorKind::InvalidArgument, "which is not tracked");
    Ok(())
}

#[test]
fn training_goes_on_from_tensorflows_checkpoint() -> Result<()> {
    let w = v([0, 0]);
    let adam = Adam::new(std::slice::from_ref(&w), 0.5)?;
    let model = BTreeMap::from([("tied", w.clone())]);
    let report = Checkpoint::new()
        .track("model", model)
        .track("opt", &adam)
        .restore_partial(fixture("run"))?;
    assert!(report.missing.is_empty() && report.unused.is_empty(), "{report:?}");

    (0..2).try_for_each(|_| adam.apply(&[2 * &w]))?;
    // What Keras 3 makes of this state. Keras 2 rounds `1 - beta_2` otherwise.
    assert_is(&w, [0.701_587_4, 1.700_624_3]);
    assert_is(adam.iterations(), 3);
    assert_is(adam.learning_rate(), 0.1);
    Ok(())
}

#[test]
fn slots_follow_their_variables_whatever_the_order() -> Result<()> {
    let (folder, [a, b]) = (scratch(), [v([1]), v([10])]);
    let sgd = Sgd::new(&[a.clone(), b.clone()], 0.1)?.momentum(0.9);
    sgd.apply(&[2 * &a, 2 * &b])?;
    Checkpoint::new()
        .track("a", &a)
        .track("b", &b)
        .track("opt", &sgd)
        .write(folder.path().join("k"))?;

    let swapped = Sgd::new(&[b.clone(), a.clone()], 0.1)?.momentum(0.9);
    Checkpoint::new().track("a", &a).track("b", &b).track("opt", &swapped).restore(&folder)?;
    swapped.apply(&[2 * &b, 2 * &a])?;
    assert_is(tf::concat([&a, &b], 0), [0.46, 4.6]);
    Ok(())
}

fn a_and_b() -> Result<tempfile::TempDir> {
    let folder = scratch();
    Checkpoint::new().track("a", v(1)).track("b", v([2, 3])).write(folder.path().join("k"))?;
    Ok(folder)
}

#[test]
fn a_partial_restore_says_what_it_matched_and_a_whole_one_insists() -> Result<()> {
    let (folder, a, other) = (a_and_b()?, v(0), v(9));
    let checkpoint = Checkpoint::new().track("a", &a).track("other", &other);
    assert_fails(checkpoint.restore(&folder), ErrorKind::NotFound, "no value for \"other\"");
    assert_is(&a, 0);

    let report = checkpoint.restore_partial(folder.path().join("k.index"))?;
    assert_eq!(
        (report.restored, report.missing, report.unused),
        (vec!["a".into()], vec!["other".into()], vec![key("b")])
    );
    assert_is(tf::stack([&a, &other], 0), [1, 9]);
    assert_fails(checkpoint.restore(""), ErrorKind::NotFound, "index");
    Ok(())
}

#[test]
fn a_value_that_does_not_fit_changes_nothing() -> Result<()> {
    let (folder, a) = (a_and_b()?, v(0));
    let restore = |b: &Variable| Checkpoint::new().track("a", &a).track("b", b).restore(&folder);
    assert_fails(restore(&v([0, 0, 0])), ErrorKind::Shape, "should be f32[3], but is f32[2]");
    assert_fails(restore(&Variable::new([0, 0])?), ErrorKind::DType, "b/.ATTRIBUTES");
    assert_is(&a, 0);

    let any_length = Variable::builder(c([0])).shape([-1]).build()?;
    restore(&any_length)?;
    assert_is(any_length, [2, 3]);
    Ok(())
}

#[test]
fn every_flipped_bit_and_every_cut_is_noticed_or_harmless() -> Result<()> {
    let (folder, a, b) = (a_and_b()?, v(0), v([0, 0]));
    let checkpoint = Checkpoint::new().track("a", &a).track("b", &b);
    for name in listing(&folder) {
        let path = folder.path().join(&name);
        let bytes = fs::read(&path).unwrap();
        for place in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[place] ^= 1 << (place % 8);
            for damaged in [&flipped[..], &bytes[..place]] {
                fs::write(&path, damaged).unwrap();
                // The index has padding, and a block that nothing reads.
                let is_accepted = checkpoint.restore(&folder).is_ok();
                assert!(!is_accepted || name == "k.index" && damaged.len() == bytes.len());
                assert_is(
                    tf::concat([tf::reshape(&a, [1]), b.value()], 0),
                    if is_accepted { [1, 2, 3] } else { [0; 3] },
                );
                a.assign(0).and(b.assign([0, 0]))?;
            }
        }
        fs::write(&path, bytes).unwrap();
    }
    fs::remove_file(folder.path().join("k.data-00000-of-00001")).unwrap();
    assert_fails(checkpoint.restore(&folder), ErrorKind::NotFound, "k.data-00000-of-00001");
    Ok(())
}

#[test]
fn writing_again_replaces_the_checkpoint_and_leaves_nothing_else() -> Result<()> {
    let folder = scratch();
    for name in listing(fixture("sliced")) {
        fs::copy(fixture("sliced").join(&name), folder.path().join(name)).unwrap();
    }
    for value in [1, 2] {
        Checkpoint::new().track("w", v(value)).write(folder.path().join("ckpt"))?;
        assert_eq!(listing(&folder), ["ckpt.data-00000-of-00001", "ckpt.index"]);
        assert_is(CheckpointReader::open(&folder)?.tensor(&key("w"))?, value);
    }
    Ok(())
}

#[test]
fn a_manager_keeps_the_latest_and_its_folder_can_move() -> Result<()> {
    let (parent, step) = (scratch(), v(0));
    let (folder, moved) = (parent.path().join("run"), parent.path().join("moved"));
    let (manager, checkpoint) =
        (CheckpointManager::new(&folder).max_to_keep(2), Checkpoint::new().track("step", &step));
    assert_eq!(manager.restore_latest(&checkpoint)?, None);
    for _ in 0..3 {
        step.assign_add(1).and(manager.save(&checkpoint))?;
    }
    assert_eq!(listing(&folder), listing(fixture("run")));
    let without_times = |folder: &std::path::Path| {
        let text = fs::read_to_string(folder.join("checkpoint")).unwrap();
        text.lines()
            .map(|line| line.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.').to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(without_times(&folder), without_times(&fixture("run")));

    // A new manager goes on from the folder's numbers, though nothing has been restored.
    fs::rename(&folder, &moved).unwrap();
    let manager = CheckpointManager::new(&moved).max_to_keep(2);
    assert_eq!(manager.latest()?, Some(moved.join("ckpt-3")));
    manager.save(&Checkpoint::new().track("step", v(0)))?;
    assert_eq!(manager.checkpoints()?, [moved.join("ckpt-3"), moved.join("ckpt-4")]);
    Ok(())
}

#[test]
fn a_manager_removes_nothing_outside_its_folder() -> Result<()> {
    let (elsewhere, folder) = (a_and_b()?, scratch());
    let listed = elsewhere.path().join("k");
    fs::write(
        folder.path().join("checkpoint"),
        format!("model_checkpoint_path: {listed:?}\nall_model_checkpoint_paths: {listed:?}\n"),
    )
    .unwrap();
    let manager = CheckpointManager::new(folder.path()).max_to_keep(1);
    assert_eq!(manager.latest()?, Some(listed));
    manager.save(&Checkpoint::new().track("a", v(0)))?;
    assert_eq!(listing(&elsewhere).len(), 2);
    Ok(())
}

#[test]
fn a_manager_keeps_a_checkpoint_that_was_saved_by_hand() -> Result<()> {
    for name in ["best", "ckpt"] {
        let (folder, checkpoint) = (scratch(), Checkpoint::new().track("w", v(1)));
        let manager = CheckpointManager::new(folder.path()).max_to_keep(1);
        manager.save(&checkpoint)?;
        let by_hand = checkpoint.save(folder.path().join(name))?;
        assert_eq!(manager.latest()?.as_ref(), Some(&by_hand));
        manager.save(&checkpoint).and(manager.save(&checkpoint))?;
        checkpoint.restore(by_hand)?;
        // Nor has the manager lost track of its own.
        assert_eq!(listing(&folder).len(), 5);
    }
    Ok(())
}

#[test]
fn a_manager_keeps_what_a_manager_of_another_name_has_listed() -> Result<()> {
    let (folder, checkpoint) = (scratch(), Checkpoint::new().track("w", v(1)));
    checkpoint.write(folder.path().join("model-7"))?;
    let list = "all_model_checkpoint_paths: \"model-7\"\nall_model_checkpoint_timestamps: 5\n";
    fs::write(folder.path().join("checkpoint"), list).unwrap();
    let manager = CheckpointManager::new(folder.path()).max_to_keep(1);
    manager.save(&checkpoint).and(manager.save(&checkpoint))?;
    assert_eq!(manager.checkpoints()?, ["model-7", "ckpt-2"].map(|name| folder.path().join(name)));
    checkpoint.restore(folder.path().join("model-7"))
}

#[test]
fn the_checkpoint_that_is_listed_is_the_one_restored() -> Result<()> {
    let (parent, w) = (scratch(), v(0));
    let (folder, checkpoint) = (parent.path().join("run"), Checkpoint::new().track("w", &w));
    for (value, prefix) in [(1, "run/best/ckpt-1"), (2, "run/ckpt-1"), (3, "other/ckpt-1")] {
        w.assign(value).and(checkpoint.write(parent.path().join(prefix)))?;
    }
    let restored = |listed: &std::path::Path| {
        fs::write(folder.join("checkpoint"), format!("model_checkpoint_path: {listed:?}\n"))
            .unwrap();
        let manager = CheckpointManager::new(&folder).max_to_keep(1);
        let by_manager = w.assign(0).and(manager.restore_latest(&checkpoint)).map(|_| w.value())?;
        w.assign(0).and(checkpoint.restore(&folder))?;
        assert_is(&w, &by_manager);
        Ok(by_manager)
    };
    assert_is(restored("best/ckpt-1".as_ref())?, 1);
    assert_is(restored("../other/ckpt-1".as_ref())?, 3);
    assert_is(restored(&folder.join("best/ckpt-1"))?, 1);
    assert_is(restored(&parent.path().join("moved/best/ckpt-1"))?, 1);
    assert_is(restored(&parent.path().join("moved/ckpt-1"))?, 2);
    assert_fails(restored("gone/ckpt-1".as_ref()), ErrorKind::NotFound, "is missing");
    let elsewhere = parent.path().join("other/ckpt-1");
    assert_fails(restored(&elsewhere), ErrorKind::InvalidArgument, "another of that name");
    // A copy of a folder holds the same checkpoint as the one that it lists.
    w.assign(2).and(checkpoint.write(&elsewhere))?;
    assert_is(restored(&elsewhere)?, 2);
    Ok(())
}

#[test]
fn a_restore_takes_the_learning_rate_of_the_file() -> Result<()> {
    let (folder, w) = (scratch(), [v(1)]);
    let (saved, restored) = (Sgd::new(&w, 0.25)?, Sgd::new(&w, 0.5)?);
    Checkpoint::new().track("opt", &saved).write(folder.path().join("k"))?;
    Checkpoint::new().track("opt", &restored).restore(&folder)?;
    restored.apply(&[c(1)])?;
    assert_is(&w[0], 0.75);
    Ok(())
}

#[test]
fn the_steps_that_a_half_precision_weight_cannot_show_are_saved_and_may_be_absent() -> Result<()> {
    let (folder, one) = (scratch(), tf::ones([], DType::BF16));
    let [whole, without] = ["whole", "without"].map(|name| folder.path().join(name));
    let w = [Variable::new(&one)?];
    // Four of these steps make the least that the weight can show.
    let sgd = Sgd::new(&w, 1.0 / 1024.0)?;
    let checkpoint = Checkpoint::new().track("w", &w).track("sgd", &sgd);
    let after = |steps| {
        (0..steps).try_for_each(|_| sgd.apply(std::slice::from_ref(&one)))?;
        tf::cast(&w[0], DType::F32).scalar::<f32>()
    };
    assert_eq!(after(2)?, 1.0);
    checkpoint.write(&whole)?;
    let others = tf::io::read(&whole)?.into_iter().filter(|(key, _)| !key.contains("master"));
    tf::io::write(&without, &others.collect())?;

    checkpoint.restore(&without)?;
    assert_eq!(after(1)?, 1.0);
    checkpoint.restore(&whole)?;
    assert_eq!(after(1)?, 1.0 - 1.0 / 256.0);
    Checkpoint::of(&sgd).write(&whole)
}

#[test]
fn a_graph_and_an_export_keep_the_small_steps_of_a_half_precision_weight() -> Result<()> {
    let (folder, one) = (scratch(), || tf::ones([], DType::BF16));
    let trainee = || {
        let w = Variable::builder(one()).name("w").build()?;
        Sgd::new(std::slice::from_ref(&w), 1.0 / 1024.0).map(|sgd| (w, sgd))
    };
    let (graph, expected) = (tf::Graph::new(), 1.0 - 1.0 / 256.0);
    let (w, step) = graph.build(|| {
        let (w, sgd) = trainee()?;
        Ok((w.value(), tf::group(|| sgd.apply(&[one()]))?))
    })?;
    let (session, prefix) = (tf::Session::new(&graph), folder.path().join("k"));
    let saved = [("w", one()), ("iter", tf::constant(0i64)), ("learning_rate", c(1.0 / 1024.0))];
    tf::io::write(&prefix, &saved.into()).and(session.restore(&prefix))?;
    (0..4).try_for_each(|_| session.run(&step, &[]).map(drop))?;
    assert_is(session.run(&w, &[])?, expected);

    let (state, path) = (trainee()?, folder.path().join("model"));
    let step = |_: &_| state.1.apply(&[one()]).map(|()| [("w", state.0.value())]);
    let none = [] as [(&str, tf::TensorSpec); 0];
    tf::saved_model::Exporter::new(&state).signature("step", none, step)?.save(&path)?;
    let model = tf::saved_model::SavedModel::load(&path)?;
    let call = |_| model.signature("step")?.call([] as [(&str, Tensor); 0])?.remove("w");
    assert_is(&(0..4).map(call).collect::<Result<Vec<_>>>()?[3], expected);
    Ok(())
}

#[test]
fn an_archive_is_called_one() {
    let folder = scratch();
    let mut tar = vec![0; 1024];
    tar[257..262].copy_from_slice(b"ustar");
    let [zip, gzip] =
        ["arrays.npz", "records/gzip.tfrecord"].map(|name| fs::read(fixture(name)).unwrap());
    for (name, bytes) in [("model.zip", zip), ("model.tar.gz", gzip), ("model.tar", tar)] {
        let path = folder.path().join(name);
        fs::write(&path, bytes).unwrap();
        assert_fails(tf::saved_model::SavedModel::load(&path), ErrorKind::Unsupported, "unpack it");
        assert_fails(tf::Graph::import(&path), ErrorKind::Unsupported, "unpack it");
        assert_fails(CheckpointReader::open(&path), ErrorKind::Unsupported, "unpack it");
    }
}

#[test]
fn every_dtype_is_read_and_written() -> Result<()> {
    let (reader, mut variables) = (CheckpointReader::open(fixture("dtypes"))?, BTreeMap::new());
    for key in reader.keys().filter(|key| key.ends_with("VARIABLE_VALUE")) {
        let (name, value) = (key.split('/').next().unwrap(), reader.tensor(key)?);
        match name {
            "text" => assert_eq!(value.to_vec::<String>()?, ["", "é", &"x".repeat(200)]),
            "empty" => assert_eq!(value.dims()?, [0, 2]),
            _ => {
                assert_eq!(reader.info(key)?.dtype_name(), name);
                assert_is(&value, [1, 0, if name == "bool" { 1 } else { 3 }]);
            }
        }
        variables.insert(name, Variable::new(value)?);
    }
    assert_eq!(variables.len(), 17);
    let iterator = reader.keys().find(|key| key.starts_with("iterator")).unwrap();
    assert_fails(reader.tensor(iterator), ErrorKind::Unsupported, "variant");

    let (prefix, _guard) = handover("dtypes/ckpt");
    Checkpoint::of(&variables).write(&prefix)?;
    let written = CheckpointReader::open(prefix)?;
    for (name, variable) in variables {
        assert!(
            tf::reduce_all(tf::equal(written.tensor(&key(name))?, variable), ..)
                .scalar::<bool>()?
        );
    }
    Ok(())
}

#[test]
fn slices_in_several_shards_are_put_together() -> Result<()> {
    let grid = tf::reshape(tf::range(0, 24, 1), [6, 4]);
    assert_is(CheckpointReader::open(fixture("sliced"))?.tensor(&key("grid"))?, &grid);
    assert_is(CheckpointReader::open(fixture("version_1"))?.tensor("grid")?, grid);
    Ok(())
}

#[test]
fn a_checkpoint_without_objects_is_matched_by_path_or_by_name() -> Result<()> {
    let (w, grid) = (v(0), Variable::builder(tf::zeros([6, 4], DType::F32)).name("grid").build()?);
    Checkpoint::new()
        .track("w", &w)
        .track("table", &grid)
        .restore(fixture("version_1/model.ckpt"))?;
    assert_is(w * tf::reduce_sum(grid, ..), 3 * 276);
    Ok(())
}

#[test]
fn what_is_no_checkpoint_is_called_what_it_is() {
    assert_fails(CheckpointReader::open("model.keras"), ErrorKind::Unsupported, "keras::Model");
    assert_fails(CheckpointReader::open(scratch()), ErrorKind::NotFound, "no checkpoint in");
    assert_fails(
        CheckpointReader::open(fixture("frozen.pb")),
        ErrorKind::NotFound,
        "no checkpoint",
    );
    let folder = scratch();
    fs::copy(fixture("run/ckpt-2.index"), folder.path().join("old.ckpt")).unwrap();
    assert_fails(
        CheckpointReader::open(folder.path().join("old.ckpt")),
        ErrorKind::Unsupported,
        "one-file format",
    );
    let traced = tf::function(|()| {
        Checkpoint::new().track("w", Variable::builder(0).build()?).write(folder.path().join("k"))
    });
    assert!(traced.call(()).is_err());
}
