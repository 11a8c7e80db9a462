use serde_json::{Value, json};
use tapeflow::io::NamedTensors;
use tapeflow::saved_model::Exporter;
use tapeflow::{self as tf, DType, TensorSpec, Variable};

use crate::Shell;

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

#[test]
fn a_timeout_ends_a_model_that_would_not() -> tf::Result<()> {
    let (shell, w) = (Shell::new(), Variable::new(1f32)?);
    Exporter::new(&w)
        .signature("f", [("x", TensorSpec::new(DType::F32, []))], |inputs| {
            let step = |x| Ok(tf::sin(x) * &w);
            Ok([("y", tf::while_loop(inputs["x"].clone(), |x| Ok(tf::less(x, 2)), step)?)])
        })?
        .save(shell.path("endless"))?;
    shell.put("in.npy", [("", 1.0)]);
    for command in ["run", "grad"] {
        shell.fails(
            &format!("{command} endless --inputs in.npy --output out.npz --timeout 0.1"),
            "timeout",
        );
    }
    shell.fails("show endless --timeout 0", "more than 0");
    shell.succeeds("show endless --timeout 1e9");
    Ok(())
}

#[test]
fn a_profile_is_a_table_and_a_trace() {
    let shell = Shell::new();
    shell.put("in.npy", [("", [1.0, 2.0])]);
    let run = "run @/module --inputs in.npy --output out.npz --profile";
    assert!(shell.succeeds(&format!("{run} trace.json")).contains("ms in ops"));
    let trace: Value =
        serde_json::from_slice(&std::fs::read(shell.path("trace.json")).unwrap()).unwrap();
    assert!(trace["traceEvents"][0]["name"].is_string());
    shell.fails(&format!("{run} in.npy"), ".json");
}

#[test]
fn names_are_escaped_where_they_are_shown() -> tf::Result<()> {
    const NAME: &str = "a\u{1b}[2J";
    let (shell, variables) = (
        Shell::new(),
        std::collections::BTreeMap::from([(NAME, Variable::builder(1f32).name(NAME).build()?)]),
    );
    shell.put("a.safetensors", [(NAME, 1.0)]);
    Exporter::new(&variables)
        .signature(NAME, [(NAME, TensorSpec::new(DType::F32, []))], |inputs| Ok(inputs.clone()))?
        .save(shell.path("model"))?;
    for text in ["show a.safetensors", "show model"].map(|line| shell.succeeds(line)) {
        assert!(text.contains("[2J") && !text.contains('\u{1b}'), "{text:?}");
    }
    Ok(())
}
