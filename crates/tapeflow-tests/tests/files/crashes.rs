//! Writes that do not finish. The writer is this program again, running [`writer`].

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Checkpoint, CheckpointManager, Module, TensorSpec};
use tapeflow_tests::damage::Rng;

use crate::prelude::*;
use crate::{listing, scratch};

const WAYS: [&str; 5] = ["managed", "prefix", "exported", "resaved", "regraphed"];

fn weights() -> [Variable; 4] {
    [(); 4].map(|()| Variable::new(tf::zeros([20_000], DType::F32)).unwrap())
}

/// Saves weights whose every element is `version`.
fn save(way: &str, folder: &Path, version: f32) -> Result<()> {
    let (weights, path) = (weights(), folder.join(way));
    let set = |weights: &[Variable]| {
        weights.iter().try_for_each(|weight| weight.assign(tf::fill([20_000], version)))
    };
    set(&weights)?;
    match way {
        "managed" => {
            CheckpointManager::new(path).max_to_keep(1).save(&Checkpoint::of(&weights)).map(drop)
        }
        "prefix" => Checkpoint::of(&weights).write(path),
        "resaved" if path.exists() => {
            SavedModel::load(&path).and_then(|model| set(&model.variables()).and(model.save(path)))
        }
        "regraphed" => Exporter::new(&weights)
            .signature("version", [] as [(&str, TensorSpec); 0], |_| Ok([("y", c(version))]))?
            .save(path),
        _ => Exporter::new(&weights).save(path),
    }
}

/// The one version that all the saved weights have.
fn saved_version(way: &str, folder: &Path) -> Result<f32> {
    let weights = match way {
        "managed" | "prefix" => {
            let weights = weights();
            Checkpoint::of(&weights).restore(folder.join(way)).map(|()| weights.to_vec())?
        }
        _ => {
            let model = SavedModel::load(folder.join(way))?;
            if let Ok(signature) = model.signature("version") {
                let of_graph = signature.call([] as [(&str, Tensor); 0])?.remove("y")?;
                assert_is(tf::reduce_max(&model.variables()[0], ..), of_graph);
            }
            model.variables()
        }
    };
    let values = tf::stack(&weights, 0).to_vec::<f32>()?;
    assert!(
        values.len() == 80_000 && values.iter().all(|&value| value == values[0]),
        "{way} is mixed"
    );
    Ok(values[0])
}

#[test]
#[ignore = "the other tests run it"]
fn writer() -> Result<()> {
    let Some((way, folder)) = env::var("WAY").ok().zip(env::var_os("FOLDER")) else {
        return Ok(());
    };
    let mut version = saved_version(&way, folder.as_ref())?;
    for _ in 0..env::var("SAVES").map_or(usize::MAX, |count| count.parse().unwrap()) {
        eprintln!("{version} is saved");
        version += 1.0;
        save(&way, folder.as_ref(), version)?;
    }
    Ok(())
}

/// Removes what the manual says can be removed.
fn tidy(folder: &Path) {
    for path in listing(folder).iter().map(|name| folder.join(name)) {
        if path.file_name().unwrap().to_str().unwrap().starts_with(".tapeflow-partial-") {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        } else if path.is_dir() {
            tidy(&path);
        }
    }
}

/// The writer, after a line of shell, which may name a program to run it `UNDER`.
fn start(setup: &str, way: &str, folder: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("{setup}\nexec $UNDER \"$0\" crashes::writer --ignored --nocapture"),
    ]);
    command.arg(env::current_exe().unwrap()).env("WAY", way).env("FOLDER", folder);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    command
}

#[test]
fn two_hundred_kills_lose_nothing_that_was_saved_and_mix_nothing() -> Result<()> {
    let (folder, mut rng) = (scratch(), Rng::with_seed(0));
    WAYS.iter().try_for_each(|way| save(way, folder.path(), 0.0))?;
    for way in WAYS.iter().cycle().take(200) {
        let mut writer = start("", way, folder.path()).spawn().unwrap();
        let mut lines = BufReader::new(writer.stderr.take().unwrap()).lines().map(Result::unwrap);
        let first = lines.next().unwrap();
        thread::sleep(Duration::from_micros(rng.u64(..15_000)));
        writer.kill().and(writer.wait()).unwrap();

        let last = lines.filter(|line| line.ends_with(" is saved")).last().unwrap_or(first);
        let reported: f32 = last.trim_end_matches(" is saved").parse().expect(&last);
        tidy(folder.path());
        let found = saved_version(way, folder.path())?;
        assert!(
            found == reported || found == reported + 1.0,
            "{way} is at {found}, after {reported}"
        );
    }
    Ok(())
}

/// A limit on the size of files stands in for a full disk, which only root could make.
#[test]
fn a_write_that_finds_no_room_is_an_error_and_changes_nothing() -> Result<()> {
    let folder = scratch();
    WAYS.iter().try_for_each(|way| save(way, folder.path(), 5.0))?;
    let before = listing(&folder);
    for way in WAYS {
        let output = start("trap '' XFSZ; ulimit -f 100", way, folder.path()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("File too large"), "{output:?}");
        assert_eq!(saved_version(way, folder.path())?, 5.0);
    }
    assert_eq!(listing(&folder), before);
    Ok(())
}

/// A line of shell that has `strace` tamper with some of the writer's system calls.
fn tampering(calls: &str, how: &str) -> String {
    format!("UNDER='strace -f -o /dev/null -e trace={calls} -e inject={calls}:{how}'")
}

#[test]
#[ignore = "needs strace"]
fn a_kill_at_each_step_of_a_write_leaves_the_old_or_the_new() -> Result<()> {
    let folder = scratch();
    for (way, call) in
        WAYS.into_iter().flat_map(|way| ["/^rename", "/^unlink"].map(|call| (way, call)))
    {
        for step in 1.. {
            save(way, folder.path(), 0.0)?;
            let setup = tampering(call, &format!("signal=KILL:when={step}"));
            let status =
                start(&setup, way, folder.path()).env("SAVES", "1").output().unwrap().status;
            tidy(folder.path());
            let found = saved_version(way, folder.path())?;
            assert!(found == 1.0 || found == 0.0 && !status.success(), "{way} at {call} {step}");
            if status.success() {
                assert!(step > 2);
                break;
            }
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs strace"]
fn two_processes_write_where_the_file_system_cannot_sync_lock_or_link() -> Result<()> {
    let folder = scratch();
    for (way, error) in WAYS.into_iter().zip(["EINVAL", "ENOSYS", "EOPNOTSUPP"].iter().cycle()) {
        save(way, folder.path(), 0.0)?;
        let setup =
            tampering("fsync,flock,linkat,renameat2,/chmod,/chown", &format!("error={error}"));
        let writers =
            [(); 2].map(|()| start(&setup, way, folder.path()).env("SAVES", "20").spawn());
        for output in writers.map(|writer| writer.unwrap().wait_with_output().unwrap()) {
            assert!(output.status.success(), "{output:?}");
        }
        assert!(saved_version(way, folder.path())? >= 20.0);
    }
    Ok(())
}
