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

#[test]
fn sgd_has_the_rate_that_keras_gives_it() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    shell.succeeds(&format!("{TRAIN} --loss mse --output new"));
    // The gradient is -1.
    assert_eq!(shell.get("new", "w/.ATTRIBUTES/VARIABLE_VALUE"), [f64::from(0.01f32)]);
    Ok(())
}

#[test]
fn what_keras_does_not_list_as_trainable_stays_frozen() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let (base, head) = (Variable::new(1f32)?, Variable::new(1f32)?);
    let lists = std::collections::BTreeMap::from([
        ("variables", vec![base.clone(), head.clone()]),
        ("trainable_variables", vec![head.clone()]),
    ]);
    Exporter::new(&lists)
        .signature("f", [("x", TensorSpec::new(DType::F32, [-1, 1]))], |inputs| {
            Ok([("y", &inputs["x"] * &base * &head)])
        })?
        .save(shell.path("model"))?;
    let text = shell.succeeds(&format!("{TRAIN} --loss mse --learning-rate 0.125 --output new"));
    for part in ["frozen in Keras", "holds no training mode"] {
        assert!(text.contains(part), "{text}");
    }
    let tuned = SavedModel::load(shell.path("new"))?;
    let values = |variables: Vec<Variable>| tf::stack(&variables, 0).to_vec::<f32>();
    assert_eq!(values(tuned.frozen_variables())?, [1.0]);
    assert_eq!(values(tuned.trainable_variables())?, [0.5]);

    // It still has a gradient.
    shell.succeeds("grad model --inputs data.npz --output slopes.npz");
    assert_eq!(shell.get("slopes.npz", "variable/variables/0"), [3.0]);
    Ok(())
}

#[test]
fn keras_2_is_trained_in_its_training_mode_and_validated_in_inference() {
    let shell = Shell::new();
    let x = tf::tile(tf::constant([[1u8, 0], [3, 0]]), [200, 1]);
    shell.put("data.npz", [("label", tf::zeros([400, 2], DType::F32)), ("x", x)]);
    let train = |options: &str| {
        let text = shell.succeeds(&format!(
            "train @/keras_2 --data data.npz --labels label --loss mse --learning-rate 0 \
             --batch-size 400 --validation data.npz --output new --force {options}"
        ));
        let mut words = text.lines().next().unwrap().split([' ', ';']);
        let [loss, held_out] = [(); 2].map(|()| words.find_map(|word| word.parse::<f64>().ok()));
        let mean = shell.get("new", "layer_with_weights-0/moving_mean/.ATTRIBUTES/VARIABLE_VALUE");
        (loss.unwrap(), held_out.unwrap(), mean[0])
    };
    // A batch is normalised to ±1 in one column of two, and dropout doubles half of that. The
    // stored mean moves half the way to 2.
    let (loss, held_out, mean) = train("");
    assert!((loss - 1.0).abs() < 0.2 && (held_out - 1.0 / 1.001).abs() < 1e-5 && mean == 1.0);
    for options in ["--inference-mode", "--freeze *moving_*"] {
        let (loss, held_out, mean) = train(options);
        assert!((loss - 2.5 / 1.001).abs() < 1e-5 && loss == held_out && mean == 0.0);
    }
}

#[test]
fn every_destination_is_tried_before_the_first_step() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let long = "n".repeat(300);
    for options in [
        "--output data.npz/new".to_owned(),
        format!("--output {long}"),
        "--output new --checkpoint-dir data.npz".to_owned(),
        format!("--output new --checkpoint-dir {long}"),
        "--output new --logdir data.npz".to_owned(),
        "--output new --profile data.npz/trace.json".to_owned(),
    ] {
        let (code, text) = shell.run(&format!("{TRAIN} --loss mse {options}"));
        assert!(code == Some(1) && text.starts_with("error: --"), "{options}: {text}");
        assert_eq!(listing(shell.path("")), ["data.npz", "model"]);
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn the_output_may_be_the_working_folder_or_a_link_to_nothing_yet() -> tf::Result<()> {
    use std::os::unix::fs::{MetadataExt, symlink};

    let shell = Shell::new();
    line(&shell)?;
    let (here, identity) = (shell.path("here"), || shell.path("here").metadata().unwrap().ino());
    std::fs::create_dir(&here).unwrap();
    let before = identity();
    let mut command =
        shell.command("train ../model --data ../data.npz --labels label --loss mse --output .");
    assert!(command.current_dir(&here).output().unwrap().status.success());
    assert_eq!(identity(), before);
    SavedModel::load(here)?;

    symlink("target", shell.path("link")).unwrap();
    shell.succeeds(&format!("{TRAIN} --loss mse --output link"));
    SavedModel::load(shell.path("target")).map(drop)
}

/// Saves a classifier with dropout, and examples for it.
pub(crate) fn classifier(shell: &Shell, examples: usize) -> tf::Result<()> {
    tf::random::set_seed(0);
    let (dense, x) = (Dense::new(4, 3)?, tf::random::normal([examples, 4], 0, 1, DType::F32));
    shell.put("data.npz", [("label", tf::argmax(x.slice(tf::s![.., ..3]), 1)), ("x", x)]);
    Exporter::new(&dense)
        .signature("f", [("x", TensorSpec::new(DType::F32, [-1, 4]))], |inputs| {
            Ok([("y", dense.call(tf::nn::dropout(&inputs["x"], 0.25)))])
        })?
        .save(shell.path("model"))
}

pub(crate) const CLASSIFY: &str = "train model --data data.npz --labels label --loss sparse-cross-entropy \
    --from-logits --batch-size 2";

pub(crate) fn kernel(shell: &Shell, model: &str) -> Vec<f64> {
    shell.get(model, "kernel/.ATTRIBUTES/VARIABLE_VALUE")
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
    // A header, two marks of a start and a graph; 15 steps; and for each epoch two numbers and two
    // histograms.
    assert_eq!(
        [events("train")?.count(), events("validation")?.count()],
        [4 + 15 + 3 * 4, 3 + 3 * 2]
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
        shell
            .succeeds_among(ranks, &format!("{train} --output many --checkpoint-dir run {options}"))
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
#[cfg(feature = "mpi")]
fn ranks_do_not_skip_a_half_precision_step_that_one_process_takes() -> tf::Result<()> {
    let shell = Shell::new();
    let variables = std::collections::BTreeMap::from([("w", Variable::new(0f32)?)]);
    Exporter::new(&variables)
        .signature("serving_default", [("x", TensorSpec::new(DType::F32, [-1, 1]))], |inputs| {
            let y = tf::cast(&inputs["x"], DType::F16) * tf::cast(&variables["w"], DType::F16);
            Ok([("y", tf::cast(y, DType::F32))])
        })?
        .save(shell.path("model"))?;
    // The scaled gradient of each output is 49,152, and `f16` cannot hold twice that.
    shell.put("data.npz", [("x", tf::fill([2, 1], 0.125f32)), ("label", tf::fill([2, 1], 1.5f32))]);
    for ranks in [1, 2, 3] {
        let train = format!("{TRAIN} --loss mse --learning-rate 1 --output new --force");
        shell.succeeds_among(ranks, &train);
        assert_eq!(shell.get("new", "w/.ATTRIBUTES/VARIABLE_VALUE"), [0.375], "{ranks} ranks");
    }
    Ok(())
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
