//! Saving while other threads train, load or save.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use tapeflow::io::{self, NamedTensors};
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Checkpoint, CheckpointManager, Module, TensorSpec};

use crate::prelude::*;
use crate::{listing, scratch};

/// What two threads give that start `work` at once, with 1 and with 2.
fn race<T: Send>(work: impl Fn(f32) -> T + Sync) -> [T; 2] {
    let start = Barrier::new(2);
    let run = |value| {
        start.wait();
        work(value)
    };
    thread::scope(|scope| {
        [1.0, 2.0].map(|value| scope.spawn(move || run(value))).map(|done| done.join().unwrap())
    })
}

/// Runs `work` while another thread does `other` again and again.
fn while_repeating(
    other: impl Fn() -> Result<()> + Sync,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let repeated = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                other()?;
            }
            Ok(())
        });
        let done = scope.spawn(work).join();
        is_done.store(true, Relaxed);
        done.unwrap().and(repeated.join().unwrap())
    })
}

/// A model whose output is 0 only if its graph and its weight are of one `version`.
fn versioned(version: f32) -> Result<Exporter> {
    let w = v(version);
    Exporter::new(&w).signature("s", [] as [(&str, TensorSpec); 0], |_| Ok([("y", &w - version)]))
}

fn check_unmixed(path: &std::path::Path) -> Result<()> {
    assert_is(&SavedModel::load(path)?.signature("s")?.call([] as [(&str, Tensor); 0])?["y"], 0);
    Ok(())
}

#[test]
fn two_writers_of_one_prefix_leave_a_whole_checkpoint() -> Result<()> {
    let folder = scratch();
    let prefix = folder.path().join("ckpt");
    for _ in 0..100 {
        let write = |value| Checkpoint::new().track("w", v([value; 1000])).write(&prefix);
        race(write).into_iter().collect::<Result<()>>()?;
        io::read(&prefix)?;
    }
    assert_eq!(listing(&folder).len(), 2);
    Ok(())
}

#[test]
fn two_managers_of_one_folder_lose_no_checkpoint() -> Result<()> {
    let folder = scratch();
    let manager = CheckpointManager::new(folder.path());
    for _ in 0..20 {
        let saved = race(|value| (manager.save(&Checkpoint::new().track("w", v(value))), value));
        for (prefix, value) in saved {
            let w = v(0);
            Checkpoint::new().track("w", &w).restore(prefix?)?;
            assert_is(w, value);
        }
    }
    assert_eq!(manager.checkpoints()?.len(), 40);
    Ok(())
}

#[test]
fn two_writers_of_one_model_leave_one_of_the_two() -> Result<()> {
    let folder = scratch();
    for round in 0..30 {
        let path = folder.path().join((round / 3).to_string());
        race(|version| versioned(version)?.save(&path)).into_iter().collect::<Result<()>>()?;
        check_unmixed(&path)?;
        assert_eq!(listing(path), ["saved_model.pb", "variables"]);
    }
    Ok(())
}

#[test]
fn of_two_writers_of_a_new_model_one_is_refused() -> Result<()> {
    let folder = scratch();
    versioned(0.0)?.save(folder.path().join("source"))?;
    for round in 0..20 {
        let path = folder.path().join(round.to_string());
        if round % 2 == 0 {
            std::fs::create_dir(&path).unwrap();
        }
        let [first, second] = race(|value| {
            let model = SavedModel::load(folder.path().join("source"))?;
            model.variables()[0].assign(value).and(model.save_new(&path))
        });
        let (winner, refused) = if first.is_ok() { (1, second) } else { (2, first) };
        assert_fails(refused, ErrorKind::InvalidArgument, "holds a model already");
        assert_is(&SavedModel::load(&path)?.variables()[0], winner);
    }
    Ok(())
}

#[test]
fn a_reader_finds_a_whole_one_during_every_kind_of_write() -> Result<()> {
    let folder = scratch();
    let [prefix, run, model] = ["ckpt", "run", "model"].map(|name| folder.path().join(name));
    let write = |version: i32| {
        let checkpoint = Checkpoint::new().track("w", v(version));
        CheckpointManager::new(&run).max_to_keep(1).save(&checkpoint)?;
        checkpoint.write(&prefix).and(versioned(version as f32)?.save(&model))
    };
    write(0)?;
    let read = || io::read(&prefix).and(io::read(&run)).and(check_unmixed(&model));
    while_repeating(read, || (1..60).try_for_each(write))
}

#[test]
fn what_is_saved_while_another_thread_trains_is_of_one_step() -> Result<()> {
    let folder = scratch();
    let [prefix, exported, resaved] = ["k", "a", "b"].map(|name| folder.path().join(name));
    Exporter::new(&[(); 40].map(|()| v(0))).save(&exported)?;
    let model = SavedModel::load(&exported)?;
    let weights = model.variables();
    let (sgd, gradients) = (Sgd::new(&weights, 1.0)?, vec![c(-1); weights.len()]);
    let check = |saved: NamedTensors| {
        let counts =
            saved.iter().filter(|(name, _)| !name.starts_with("sgd") || name.contains("iter"));
        let counts: Vec<f32> =
            counts.map(|(_, x)| tf::cast(x, DType::F32).scalar().unwrap()).collect();
        assert!(counts.len() >= 40 && counts.iter().all(|&count| count == counts[0]), "{counts:?}");
    };
    let save = |_| {
        Checkpoint::new().track("model", &weights).track("sgd", &sgd).write(&prefix)?;
        Exporter::new(&weights).save(&exported).and(model.save(&resaved))?;
        check(NamedTensors::of(&weights)?);
        [&prefix, &exported, &resaved].iter().try_for_each(|path| io::read(path).map(check))
    };
    while_repeating(|| sgd.apply(&gradients), || (0..20).try_for_each(save))
}
