//! The commands, on the files that TensorFlow wrote for the library's tests.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tapeflow::io::{self, NamedTensors};
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{self as tf, DType, Module, Tensor, TensorSpec, Variable};

/// A folder to run commands in, where `@` stands for that of the fixtures.
struct Shell(tempfile::TempDir);

impl Shell {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn put(&self, name: &str, arrays: impl Into<NamedTensors>) {
        io::write(self.0.path().join(name), &arrays.into()).unwrap();
    }

    fn get(&self, name: &str, key: &str) -> Vec<f64> {
        tf::cast(&io::read(self.0.path().join(name)).unwrap()[key], DType::F64).to_vec().unwrap()
    }

    /// The exit code, and all that was printed.
    fn run(&self, line: &str) -> (Option<i32>, String) {
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tapeflow/tests/fixtures");
        let words = line.split(' ').map(|word| word.replace('@', fixtures.to_str().unwrap()));
        let output = Command::new(env!("CARGO_BIN_EXE_tapeflow"))
            .args(words)
            .current_dir(&self.0)
            .output()
            .unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        let (code, text) = self.run(line);
        assert_eq!(code, Some(0), "{text}");
        text
    }

    #[track_caller]
    fn fails(&self, line: &str, part: &str) {
        let entries = || self.0.path().read_dir().unwrap().count();
        let (before, (code, text)) = (entries(), self.run(line));
        assert!(
            code == Some(1) && text.contains(part) && !text.contains(".rs:"),
            "{code:?}: {text}"
        );
        assert_eq!(entries(), before, "something was left behind");
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }
}

#[test]
fn show_describes_every_kind_of_file() {
    let shell = Shell::new();
    let model = shell.json("show @/module/saved_model.pb --json");
    assert_eq!(
        model["signatures"]["serving_default"]["inputs"],
        json!([{"name": "x", "dtype": "float32", "shape": [null]}])
    );
    assert_eq!(model["unsupported_ops"], json!(["DecodeBase64", "DecodeWav"]));
    assert_eq!(shell.json("show @/frozen.pb --json")["outputs"][0]["name"], "y:0");
    assert!(shell.succeeds("show @/module").contains("not trainable"));
    assert!(shell.succeeds("show @/dtypes").contains("variant"));
    assert!(shell.succeeds("show @/version_1/model.ckpt.meta").contains("grid/part_1"));
    assert!(shell.succeeds("show @/weights.safetensors").contains("[6, 4]"));
    shell.fails("show model.keras", ".export(");
    shell.fails("show", "MODEL");
}

#[test]
fn run_and_grad_take_arrays_as_people_save_them() {
    let shell = Shell::new();
    shell.put("in.npy", [("", [1.0f64, 2.0])]);
    shell.put("in.npz", [("arr_0", [1.0f32, 2.0])]);
    for inputs in ["in.npy", "in.npz"] {
        shell.succeeds(&format!("run @/module --inputs {inputs} --output out.npz"));
        assert_eq!(shell.get("out.npz", "y"), [2.0, 8.0]);
    }
    shell.succeeds("grad @/module --inputs in.npy --of y --output out.npz");
    assert_eq!(
        [shell.get("out.npz", "input/x"), shell.get("out.npz", "variable/w")].concat(),
        [4.0, 8.0, 5.0]
    );
    shell.succeeds("run @/frozen.pb --fetch y:0 --fetch w:0 --inputs in.npy --output out.npz");
    assert_eq!(shell.get("out.npz", "y:0")[4], 96.0);
    shell.put("x.npz", [("x:0", [1.0f32, 2.0, 3.0])]);
    shell
        .succeeds("run @/version_1/model.ckpt.meta --fetch loop:0 --inputs x.npz --output out.npz");
    assert_eq!(shell.get("out.npz", "loop:0"), [1.0, 5.0, 18.0]);
    assert!(shell.json("bench @/module --inputs in.npy --runs 3")["median_ms"].is_f64());
}

#[test]
fn what_does_not_fit_is_named() {
    let shell = Shell::new();
    let refused = |arrays: NamedTensors, part| {
        shell.put("in.npz", arrays);
        shell.fails("run @/module --inputs in.npz --output out.npz", part);
    };
    refused([("a", [1.0]), ("b", [1.0])].into(), "takes \"x\", but is given \"a\", \"b\"");
    refused([("x", [[1.0]])].into(), "should be float32 [?], but is float32 [1, 1]");
    refused([("x", [1])].into(), "but is int32 [1]");
    refused([("x", [1e300])].into(), "does not fit");
    shell.put("in.npz", [("x", "text")]);
    shell.fails(
        "run @/module --signature rare --inputs in.npz --output out.npz",
        "error: unsupported ops DecodeBase64, DecodeWav\n",
    );
    shell.fails("run @/module --inputs in.npz --output in.npz", "--force");
    shell.fails("grad @/module --of z --output out.npz", "it has [\"y\"]");
}

#[test]
fn convert_keeps_names_and_values_and_replaces_nothing_unasked() {
    let shell = Shell::new();
    for pair in ["@/version_1 a.npz", "a.npz b.safetensors", "b.safetensors c/ckpt"] {
        shell.succeeds(&format!("convert {pair}"));
        shell.fails(&format!("convert {pair}"), "--force");
        shell.succeeds(&format!("convert {pair} --force"));
    }
    assert_eq!(shell.get("c", "grid"), (0..24).map(f64::from).collect::<Vec<_>>());
    shell.fails("convert @/dtypes d.npz", "variant");
    shell.succeeds("convert @/dtypes d.npz --skip iterator*");
    shell.fails("convert @/version_1 new/../a.npz", "goes up from");
}

/// Saves `y = w x + b`, which starts at zero, beside a variable that it does not use.
fn line(shell: &Shell) -> tf::Result<()> {
    let variables: std::collections::BTreeMap<_, _> =
        ["w", "b", "idle"].map(|name| (name, Variable::new(0f32).unwrap())).into();
    shell
        .put("data.npz", [("x", tf::constant([[1.0], [2.0]])), ("label", tf::constant([1i64, 0]))]);
    Exporter::new(&variables)
        .signature("serving_default", [("x", TensorSpec::new(DType::F32, [-1, 1]))], |inputs| {
            Ok([("y", &inputs["x"] * &variables["w"] + &variables["b"])])
        })?
        .save(shell.0.path().join("model"))
}

const TRAIN: &str = "train model --data data.npz --labels label --optimizer sgd";

#[test]
fn train_takes_the_steps_that_the_formulas_give() -> tf::Result<()> {
    let shell = Shell::new();
    line(&shell)?;
    let weights = |options: &str| {
        let text =
            shell.succeeds(&format!("{TRAIN} --learning-rate 0.25 --output new --force {options}"));
        assert_eq!(text.matches("\"idle\"").count(), 1, "{text}");
        let values = SavedModel::load(shell.0.path().join("new"))?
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
