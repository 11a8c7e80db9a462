use tapeflow::layers::Dense;
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{self as tf, DType, Module, Tensor, TensorSpec, Variable};
use tapeflow_tests::{handover, listing};

use crate::Shell;

/// Saves `y = w x + b`, which starts at zero, beside a variable that it does not use.
pub(crate) fn line(shell: &Shell) -> tf::Result<()> {
    let variables: std::collections::BTreeMap<_, _> =
        ["w", "b", "idle"].map(|name| (name, Variable::new(0f32).unwrap())).into();
    shell
        .put("data.npz", [("x", tf::constant([[1.0], [2.0]])), ("label", tf::constant([1i64, 0]))]);
    Exporter::new(&variables)
        .signature("serving_default", [("x", TensorSpec::new(DType::F32, [-1, 1]))], |inputs| {
            Ok([("y", &inputs["x"] * &variables["w"] + &variables["b"])])
        })?
        .save(shell.path("model"))
}

pub(crate) const TRAIN: &str = "train model --data data.npz --labels label --optimizer sgd";

#[test]
fn train_takes_the_steps_that_the_formulas_give() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let weights = |options: &str| {
        let text =
            shell.succeeds(&format!("{TRAIN} --learning-rate 0.25 --output new --force {options}"));
        assert_eq!(text.matches("\"idle\"").count(), 1, "{text}");
        let values = SavedModel::load(shell.path("new"))?
            .variables()
            .into_iter()
            .map(|variable| variable.value());
        tf::stack(values.collect::<Vec<Tensor>>(), 0).to_vec::<f32>()
    };
    // In the order b, idle, w.
    assert_eq!(weights("--loss mse")?, [0.25, 0.0, 0.25]);
    assert_eq!(weights("--loss mse --batch-size 1 --no-shuffle")?, [-0.25, 0.0, -1.0]);
    assert_eq!(
        weights("--loss mse --epochs 2 --freeze b* --validation data.npz")?,
        [0.0, 0.0, 0.1875]
    );
    assert_eq!(weights("--loss binary-cross-entropy --from-logits")?, [0.0, 0.0, -0.0625]);
    Ok(())
}

#[test]
fn train_refuses_before_it_loses_anything() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let refused = |options: &str, part| shell.fails(&format!("{TRAIN} {options}"), part);
    refused("--loss mse --output model", "--force");
    refused("--loss mse --output . --force", "neither a SavedModel");
    refused("--loss mse --output new --freeze kernel", "matches no variable");
    refused("--loss sparse-cross-entropy --output new", "binary-cross-entropy");
    refused("--loss mse --output new --learning-rate 1e30 --epochs 3", "nothing is saved");
    shell.put("data.npz", [("x", tf::constant([[1.0], [2.0]])), ("label", tf::constant([1]))]);
    refused("--loss mse --output new", "has 1 labels, but 2 rows");
    Ok(())
}

/// Saves a classifier with dropout, and examples for it.
fn classifier(shell: &Shell, examples: usize) -> tf::Result<()> {
    tf::random::set_seed(0);
    let (dense, x) = (Dense::new(4, 3)?, tf::random::normal([examples, 4], 0, 1, DType::F32));
    shell.put("data.npz", [("label", tf::argmax(x.slice(tf::s![.., ..3]), 1)), ("x", x)]);
    Exporter::new(&dense)
        .signature("f", [("x", TensorSpec::new(DType::F32, [-1, 4]))], |inputs| {
            Ok([("y", dense.call(tf::nn::dropout(&inputs["x"], 0.25)))])
        })?
        .save(shell.path("model"))
}

const CLASSIFY: &str = "train model --data data.npz --labels label --loss sparse-cross-entropy \
    --from-logits --batch-size 2";

fn kernel(shell: &Shell, model: &str) -> Vec<f64> {
    shell.get(model, "kernel/.ATTRIBUTES/VARIABLE_VALUE")
}

#[test]
fn a_run_goes_on_from_its_checkpoint_and_from_no_other() -> tf::Result<()> {
    let shell = Shell::new();
    classifier(&shell, 9)?;
    let resume =
        |options: &str| format!("{CLASSIFY} --checkpoint-dir run --output parts --force {options}");
    let whole = shell.succeeds(&format!("{CLASSIFY} --epochs 4 --output whole"));
    shell.succeeds(&resume("--epochs 1"));
    let rest = shell.succeeds(&resume("--epochs 4"));
    assert!(
        whole.lines().skip(1).eq(rest.lines().take(3)) && rest.contains("after step 5 of 20"),
        "{rest}"
    );
    assert_eq!(kernel(&shell, "parts"), kernel(&shell, "whole"));
    assert_eq!(
        listing(shell.path("run")).iter().filter(|name| name.ends_with(".index")).count(),
        2
    );

    shell.succeeds(&resume("--epochs 5 --learning-rate 0"));
    assert_eq!(kernel(&shell, "parts"), kernel(&shell, "whole"));
    shell.fails(&resume("--epochs 2"), "--epochs 2 has only 10");
    shell.fails(&resume("--epochs 9 --seed 1"), "had \"--seed 0\", and this one has \"--seed 1\"");
    shell.fails(&format!("{CLASSIFY} --output new --logdir new/logs"), "lies in --output");
    shell
        .fails(&resume("--epochs 9").replace("train model", "train whole"), "a model with weights");
    classifier(&shell, 10)?;
    shell.fails(&resume("--epochs 9"), "9 examples");
    Ok(())
}

#[test]
#[cfg(unix)]
fn an_interrupted_run_saves_and_ends_as_an_unbroken_one() -> tf::Result<()> {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    let shell = Shell::new();
    classifier(&shell, 400)?;
    // Gives how many epochs were finished.
    let interrupt = |signal: &str, options: &str| {
        let mut command =
            shell.command(&format!("{CLASSIFY} --epochs 1000000 --output parts {options}"));
        let mut run = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut lines = BufReader::new(run.stdout.take().unwrap()).lines().map(Result::unwrap);
        let first = lines.next().unwrap();
        Command::new("sh").args(["-c", &format!("kill -{signal} {}", run.id())]).status().unwrap();
        let last = lines.last().unwrap_or(first);
        assert_eq!(run.wait().unwrap().code(), Some(130));
        last.split([' ', '/']).nth(1).unwrap().parse::<usize>().unwrap()
    };
    interrupt("INT", "--checkpoint-dir run");
    let epochs = interrupt("TERM", "--checkpoint-dir run") + 2;
    let rest = shell
        .succeeds(&format!("{CLASSIFY} --epochs {epochs} --output parts --checkpoint-dir run"));
    let whole = shell.succeeds(&format!("{CLASSIFY} --epochs {epochs} --output whole"));
    assert!(whole.lines().skip(epochs - 2).eq(rest.lines().take(2)), "{whole}{rest}");
    assert_eq!(kernel(&shell, "parts"), kernel(&shell, "whole"));

    for saved in ["parts-interrupted", "parts-interrupted-2"] {
        interrupt("INT", "--force");
        assert_ne!(kernel(&shell, saved), kernel(&shell, "model"));
    }
    assert_eq!(kernel(&shell, "parts"), kernel(&shell, "whole"));
    Ok(())
}

/// The tests under `handover` hold what TensorBoard reads there against what was printed.
#[test]
fn a_run_is_logged() -> tf::Result<()> {
    let (shell, (folder, _guard)) = (Shell::new(), handover("logs"));
    classifier(&shell, 9)?;
    let mut command = shell
        .command(&format!("{CLASSIFY} --epochs 3 --validation data.npz --output new --logdir"));
    let output = command.arg(&folder).output().unwrap();
    assert_eq!(listing(&folder), ["train", "validation"]);
    let events = |run: &str| {
        tf::data::RecordReader::open(folder.join(run).join(&listing(folder.join(run))[0]))
    };
    // A header and a graph; 15 steps; and for each epoch two numbers and two histograms.
    assert_eq!(
        [events("train")?.count(), events("validation")?.count()],
        [2 + 15 + 3 * 4, 1 + 3 * 2]
    );
    std::fs::write(folder.join("printed.txt"), output.stdout).unwrap();
    Ok(())
}

#[test]
#[cfg(feature = "mpi")]
fn ranks_train_as_one_process_does_and_go_on_with_another_number() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let x = tf::reshape(tf::linspace(-1f32, 1f32, 11), [11, 1]);
    shell.put("data.npz", [("label", tf::sin(&x) + 1), ("x", x)]);
    let train = format!(
        "{TRAIN} --loss mse --learning-rate 0.1 --batch-size 5 --validation data.npz --force"
    );
    let among = |ranks, options: &str| {
        let mut launcher = tapeflow_tests::mpirun(ranks);
        launcher
            .arg(crate::PROGRAM)
            .args(Shell::words(&format!("{train} --output many --checkpoint-dir run {options}")));
        let output = launcher.current_dir(&shell.0).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let printed = among(3, "--epochs 2 --logdir logs") + &among(2, "--epochs 4");
    let expected = shell.succeeds(&format!("{train} --output one --epochs 4"));

    let numbers = |text: &str| {
        text.split([' ', ';', '\n']).filter_map(|word| word.parse().ok()).collect::<Vec<f64>>()
    };
    assert_eq!(numbers(&printed).len(), 8, "{printed}");
    tf::debugging::assert_near(numbers(&printed), numbers(&expected), 1e-5, "the losses")?;
    let slope = |model| shell.get(model, "w/.ATTRIBUTES/VARIABLE_VALUE");
    assert_eq!(listing(shell.path("logs/train")).len(), 1);
    tf::debugging::assert_near(slope("many"), slope("one"), 1e-6, "the weight")
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_to_be_one_of_several() {
    let output = Shell::new()
        .command(&format!("{CLASSIFY} --output new"))
        .env("OMPI_COMM_WORLD_SIZE", "2")
        .output();
    assert!(
        String::from_utf8(output.unwrap().stderr).unwrap().contains("without the feature `mpi`")
    );
}
