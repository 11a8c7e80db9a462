//! The note that a function keeps being traced again. It goes to standard error, so each test runs
//! its program in a process of its own.

use std::process::Command;
use std::{env, thread};

use tapeflow::data::Batches;
use tapeflow::layers::Dense;
use tapeflow::optimizers::Sgd;
use tapeflow::train::Trainer;
use tapeflow::{Module, TensorSpec};

use crate::prelude::*;

/// Runs the present test again, and has it call `program`. Checks that there is one note with all
/// of `parts`, or none if there are no parts.
#[track_caller]
fn assert_notes(parts: &[&str], program: impl FnOnce() -> Result<()>) {
    const IS_CHILD: &str = "TAPEFLOW_TEST_IS_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        return program().unwrap();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let output = command.output().unwrap();
    let [report, notes] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(report.contains("1 passed"), "{report}");
    assert_eq!(notes.lines().count(), parts.len().min(1), "{notes}");
    assert!(parts.iter().all(|part| notes.contains(part)), "{notes}");
}

fn rows(count: usize) -> Tensor {
    tf::ones([count, 3], DType::F32)
}

#[test]
fn changing_sizes_bring_one_note_with_the_line_and_a_signature() {
    let (add, line) = (tf::function(|(a, b): (Tensor, Tensor)| Ok(a + b)), line!());
    let parts = [
        &format!("retracing.rs:{line}:"),
        "tensor 1 of its argument went from f32[7, 3] to f32[8, 3]",
        "[TensorSpec::new(DType::F32, []), TensorSpec::new(DType::F32, [-1, 3])]",
    ];
    assert_notes(&parts, || (1..80).try_for_each(|n| add.call((c(1), rows(n))).map(drop)));
}

#[test]
fn a_changing_structure_is_told_from_a_size() {
    let sum = tf::function(|terms: Vec<Tensor>| Ok(tf::add_n(terms)));
    let program = || (1..10).try_for_each(|n| sum.call(vec![c(1); n]).map(drop));
    assert_notes(&["a length", "Keep to one structure"], program);
}

#[test]
fn a_signature_that_meets_ever_new_sizes_is_advised_to_pad() {
    let double =
        tf::function(|x: Tensor| Ok(x * 2)).input_signature([TensorSpec::new(DType::F32, [-1, 3])]);
    let program = || (1..80).try_for_each(|n| double.call(rows(n)).map(drop));
    assert_notes(&["compiled for more than the 64 shapes", "Pad"], program);
}

#[test]
fn a_function_that_is_made_for_each_call_is_noted() {
    let double = |x: Tensor| tf::function(|x: Tensor| Ok(x * 2)).call(x).map(drop);
    assert_notes(&["outside the loop"], || (0..80).map(|_| rows(1)).try_for_each(double));
}

#[test]
fn a_trainer_is_named_in_place_of_a_line_of_the_library() {
    assert_notes(&["a `Trainer`'s step has been traced", "Pad the batches"], || {
        let model = Dense::new(3, 3)?;
        let sgd = Sgd::new(&model.trainable_variables(), 0.1)?;
        let trainer = Trainer::new(&model, sgd, |y: Tensor, p: Tensor| tf::reduce_sum(y - p, 1));
        (1..10).try_for_each(|n| trainer.evaluate(&Batches::new((rows(n), rows(n)), n)?).map(drop))
    });
}

#[test]
fn ordinary_training_brings_no_note() {
    assert_notes(&[], || {
        let layers: Vec<_> = (0..10).map(v).collect();
        let inner = tf::function(|x: Tensor| Ok(x * 2));
        let step = tf::function(|x: Tensor| {
            (1..10).try_for_each(|n| inner.call(rows(n)).map(drop))?;
            Ok(x * layers.trainable_variables().len())
        });
        for layer in &layers {
            [32, 5, 64, 9, 128, 1].into_iter().try_for_each(|n| step.call(rows(n)).map(drop))?;
            layer.set_trainable(false);
        }
        assert_eq!(step.trace_count(), 60);
        Ok(())
    });
}

#[test]
fn the_note_can_be_turned_off() {
    assert_notes(&[], || {
        tf::config::set_retracing_notes(false);
        let double = tf::function(|x: Tensor| Ok(x * 2));
        (1..20).try_for_each(|n| double.call(rows(n)).map(drop))
    });
}
