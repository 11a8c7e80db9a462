//! Each of these must end the job, and say why.

use std::collections::BTreeMap;
use std::path::Path;

use tapeflow::distribute::{Reduction, Strategy};
use tapeflow::{Checkpoint, CheckpointManager};
use tapeflow_tests::{mpirun, scratch};

use crate::prelude::*;

/// Rank 1 goes wrong in the way called `failure`.
pub(crate) fn fail(strategy: Strategy, failure: &str, folder: &Path) -> Result<()> {
    let mut model = BTreeMap::from([("bias", v([0])), ("kernel", v([0, 0]))]);
    let mut manager = CheckpointManager::new(folder);
    manager.save(&Checkpoint::of(&model))?;
    match failure {
        _ if strategy.rank() != 1 => {}
        "shape" => _ = model.insert("kernel", v([0])),
        "dtype" => _ = model.insert("kernel", Variable::new([0.0, 0.0])?),
        "number" => _ = model.insert("scale", v(0)),
        "error" => (c([1, 2]) + [1, 2, 3]).check()?,
        "panic" => panic!("a bug"),
        "early" => return Ok(()),
        "saving" => Checkpoint::of(&model).write(folder.join("mine"))?,
        _ => manager = CheckpointManager::new(folder.join("elsewhere")),
    }
    strategy.broadcast(&model)?;
    manager.restore_latest(&Checkpoint::of(&model))?;
    strategy.all_reduce(1, Reduction::Sum).check()
}

#[test]
fn what_goes_wrong_on_one_rank_ends_the_job_and_is_named() {
    let cases = [
        ("shape", "\"kernel\" as f32[2], where rank 1 has the variable \"kernel\" as f32[1]"),
        ("dtype", "rank 1 has the variable \"kernel\" as f64[2]"),
        ("number", "rank 0 has nothing more, where rank 1 has the variable \"scale\""),
        ("error", "error on rank 1: Add: shapes [2] and [3]"),
        ("panic", "a bug"),
        ("early", "rank 0 has a broadcast, where rank 1 has the end"),
        ("saving", "which every rank calls"),
        ("folder", "a folder that all ranks must share"),
    ];
    for (failure, part) in cases {
        let message = crate::launch(mpirun(2), failure, scratch().path()).unwrap_err();
        assert!(message.contains(part), "{failure}: {message}");
    }
}
