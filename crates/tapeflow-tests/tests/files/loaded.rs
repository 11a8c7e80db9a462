use std::fs;

use tapeflow::saved_model::{Exporter, LoadOptions, SavedModel, Structure, supported_ops};
use tapeflow::{Module, TensorSpec};

use crate::prelude::*;
use crate::{fixture, listing, scratch};

fn call(model: &SavedModel, signature: &str, x: impl tf::IntoTensor) -> Result<Tensor> {
    model.signature(signature)?.call([("x", x)])?.remove("y")
}

#[test]
fn a_model_is_trained_and_saved_with_all_that_it_had() -> Result<()> {
    let (model, folder) = (SavedModel::load(fixture("module"))?, scratch());
    let [w] = &model.trainable_variables()[..] else { panic!() };
    let tape = GradientTape::new();
    let y = call(&model, "serving_default", [1, 2])?;
    assert_is(&y, [2, 8]);
    w.assign_sub(0.1 * tape.gradient(y, w)?)?;
    model.save(&folder)?;
    assert_eq!(listing(&folder), ["assets", "saved_model.pb", "variables"]);
    assert_eq!(
        fs::read(folder.path().join("saved_model.pb")).unwrap(),
        fs::read(fixture("module/saved_model.pb")).unwrap()
    );

    let tuned = SavedModel::load(folder.path().join("saved_model.pb"))?;
    assert_is(call(&tuned, "serving_default", [1, 2])?, [1.5, 6.0]);
    assert_is(d(|x| call(&tuned, "steep", x).unwrap(), &c([[1]])), [[7]]);
    assert_is(call(&tuned, "lookup", ["two", "zero", "ten"])?, [2, 0, -1]);
    let flags: Vec<_> = tuned
        .named_variables()
        .into_iter()
        .map(|(key, variable)| (key, variable.trainable()))
        .collect();
    assert_eq!(flags, [("w".into(), true), ("frozen".into(), false)]);
    Ok(())
}

#[test]
fn what_was_frozen_in_keras_is_thawed_and_what_was_never_trainable_is_not() -> Result<()> {
    let model = SavedModel::load(fixture("partly_frozen"))?;
    let counts = || [model.trainable_variables().len(), model.frozen_variables().len()];
    assert_eq!(counts(), [1, 2]);
    model.set_trainable(false);
    assert_eq!(counts(), [0, 3]);
    model.set_trainable(true);
    assert_eq!(counts(), [3, 0]);

    let tape = GradientTape::new();
    let y = model.signature("serving_default")?.call([("x", [[2]])])?;
    let [_, bias, _] = &tape.gradient(&y, &model.variables())?[..] else { panic!() };
    assert_is(bias, tf::reshape(&model.variables()[2], [1]));

    let model = SavedModel::load(fixture("module"))?;
    model.set_trainable(true);
    assert_eq!(model.trainable_variables().len(), 1);
    Ok(())
}

#[test]
fn a_frozen_variable_is_exported_as_not_trainable() -> Result<()> {
    let (weights, folder) = ([v(2), v(3)], scratch());
    weights[0].set_trainable(false);
    let inputs = [("x", TensorSpec::new(DType::F32, []))];
    Exporter::new(&weights)
        .signature("serving_default", inputs, |x| Ok([("y", &x["x"] * &weights[0] * &weights[1])]))?
        .save(&folder)?;

    let model = SavedModel::load(&folder)?;
    assert_is(call(&model, "serving_default", 1)?, 6);
    assert_is(tf::stack(model.trainable_variables(), 0), [3]);
    Ok(())
}

#[test]
fn a_model_is_saved_over_itself_and_over_nothing_else() -> Result<()> {
    let folder = scratch();
    let path = folder.path().join("model");
    SavedModel::load(fixture("module"))?.save(&path)?;
    fs::write(path.join("notes.txt"), "mine").unwrap();
    let model = SavedModel::load(&path)?;
    model.variables()[0].assign(3)?;
    model.save(&path).and(model.save(&path))?;
    assert_is(call(&SavedModel::load(&path)?, "serving_default", [2])?, [12]);
    assert_eq!(listing(&path), ["assets", "notes.txt", "saved_model.pb", "variables"]);

    assert_fails(model.save(&folder), ErrorKind::InvalidArgument, "neither a SavedModel nor");
    fs::remove_file(path.join("assets/words.txt")).unwrap();
    assert_fails(model.save(folder.path().join("copy")), ErrorKind::NotFound, "words.txt");
    assert_eq!(listing(&folder), ["model"]);
    Ok(())
}

#[test]
fn missing_ops_fail_only_the_signature_that_needs_them_and_are_all_named() -> Result<()> {
    let model = SavedModel::load(fixture("module"))?;
    assert_eq!(model.signature("rare")?.unsupported_ops()?, ["MatchingFiles", "ReadFile"]);
    assert_fails(
        call(&model, "rare", "x"),
        ErrorKind::Unsupported,
        "unsupported ops MatchingFiles, ReadFile\n",
    );
    Ok(())
}

#[test]
fn wrong_arguments_get_what_was_expected_and_what_was_found() -> Result<()> {
    let model = SavedModel::load(fixture("module"))?;
    let signature = model.signature("serving_default")?;
    assert_fails(
        model.signature("serve"),
        ErrorKind::NotFound,
        "\"recurrent\", \"serving_default\"",
    );
    assert_fails(
        signature.call([("z", [1])]),
        ErrorKind::InvalidArgument,
        "takes \"x\", but is given \"z\"",
    );
    assert_fails(
        signature.call([("x", [[1]])]),
        ErrorKind::Shape,
        "should be float32 [?], but is float32 [1, 1]",
    );
    assert_fails(signature.call([("x", tf::constant([1]))]), ErrorKind::DType, "but is int32 [1]");
    assert_fails(
        SavedModel::load_with(fixture("module"), LoadOptions::default().tags(["gpu"])),
        ErrorKind::NotFound,
        "serve",
    );
    assert_fails(SavedModel::load("model.h5"), ErrorKind::Unsupported, "keras::Model");
    assert_fails(SavedModel::load(fixture("")), ErrorKind::NotFound, "there is one in");
    Ok(())
}

#[test]
fn a_loop_over_lists_agrees_with_its_formula_however_it_is_called() -> Result<()> {
    let model = SavedModel::load(fixture("module"))?;
    let w = &model.trainable_variables()[0];
    let formula = |x: &Tensor| {
        let rest = tf::scan(|h, row| Ok(tf::tanh(h * w + row)), x.slice(s![1..]), x.slice(s![0]))?;
        Ok(tf::concat([x.slice(s![..1]), rest], 0))
    };
    let measure = |f: &dyn Fn(&Tensor) -> Result<Tensor>, x: Tensor| {
        let tape = watching(&x);
        let y = f(&x)?;
        let (slope, of_w) = tape.gradient(tf::square(&y), (&x, w))?;
        Ok([y, of_w, tape.gradient(tf::square(&slope), &x)?, slope])
    };
    let loaded = |x| measure(&|x| call(&model, "recurrent", x), x);
    let any_size = tf::function(loaded).input_signature([TensorSpec::new(DType::F32, [-1, -1])]);
    for dims in [[4, 2], [2, 3]] {
        let x = tf::random::stateless_uniform(dims, [1, 2], -0.3, 0.3, DType::F32);
        let expected = measure(&formula, x.clone())?;
        assert_is(call(&model, "recurrent", &x)?, &expected[0]);
        for found in [loaded(x.clone())?, tf::function(loaded).call(x.clone())?, any_size.call(x)?]
        {
            for (found, expected) in found.iter().zip(&expected) {
                tf::debugging::assert_near(found, expected, 1e-3, "")?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_loaded_model_is_exported_inside_a_larger_one() -> Result<()> {
    let (parts, folder) = ((SavedModel::load(fixture("module"))?, v(10)), scratch());
    let vector = |dtype| [("x", TensorSpec::new(dtype, [-1]))];
    Exporter::new(&parts)
        .signature("scaled", vector(DType::F32), |inputs| {
            Ok([(
                "y",
                call(&parts.0, "steep", call(&parts.0, "serving_default", &inputs["x"])?)?
                    * &parts.1,
            )])
        })?
        .signature("lookup", vector(DType::String), |inputs| {
            parts.0.signature("lookup")?.call(inputs)
        })?
        .save(&folder)?;
    let model = SavedModel::load(&folder)?;
    assert_is(call(&model, "scaled", [1, 2])?, [20, 80]);
    assert_is(d(|x| call(&model, "scaled", x).unwrap(), &c([1])), [280]);
    assert_is(call(&model, "lookup", ["ten", "one"])?, [-1, 1]);
    Ok(())
}

#[test]
fn a_keras_2_model_runs_in_both_modes() -> Result<()> {
    let model = SavedModel::load(fixture("keras_2"))?;
    let (function, x) = (model.function("__call__")?, tf::tile(c([[1, 0], [3, 0]]), [200, 1]));
    assert_is(function.call([Structure::from(&x)])?.tensor()?, &x / 1.001f64.sqrt());

    tf::random::set_seed(0);
    let y = function
        .call_with([Structure::from(&x)], [("training", true.into())])?
        .tensor()?
        .slice(s![.., 0]);
    let is_kept = tf::not_equal(&y, 0);
    assert_is(tf::abs(y), tf::select(&is_kept, 2.0 / 1.001f64.sqrt(), 0.0));
    assert!(
        (160..240).contains(&tf::reduce_sum(tf::cast(is_kept, DType::I32), ..).scalar::<i32>()?)
    );
    let (_, mean) =
        model.named_variables().into_iter().find(|(key, _)| key.ends_with("moving_mean")).unwrap();
    assert_is(mean, [1, 0]);

    assert_fails(function.call([c(1).into()]), ErrorKind::InvalidArgument, "training=True");
    assert_fails(model.function("call"), ErrorKind::NotFound, "\"__call__\"");
    Ok(())
}

#[test]
fn a_model_of_tensorflow_1_is_trained_and_saved_with_its_parts() -> Result<()> {
    let (model, folder) = (SavedModel::load(fixture("version_1_model"))?, scratch());
    let (variables, tape) = (model.trainable_variables(), GradientTape::new());
    let y = call(&model, "serving_default", [2])?;
    assert_is(&y, [[96, 102, 108, 114]]);
    let gradients = tape.gradient(y, &variables)?;
    assert_is(&gradients[0], 140);
    assert_is(&gradients[2], [[0; 4], [6; 4], [0; 4]]);

    variables[2].assign_sub(&gradients[2]).and(model.save(&folder))?;
    assert_is(call(&SavedModel::load(&folder)?, "serving_default", [1])?, [[30, 33, 36, 39]]);
    Ok(())
}

#[test]
fn no_file_outside_the_folder_is_read() -> Result<()> {
    let model = SavedModel::load(fixture("reads_elsewhere"))?;
    assert_fails(
        call(&model, "serving_default", ["one"]),
        ErrorKind::Io,
        "outside the model's folder",
    );
    #[cfg(unix)]
    {
        let folder = scratch();
        SavedModel::load(fixture("module"))?.save(&folder)?;
        let asset = folder.path().join("assets/words.txt");
        fs::remove_file(&asset)
            .and(std::os::unix::fs::symlink(fixture("module/assets/words.txt"), asset))
            .unwrap();
        assert_fails(
            call(&SavedModel::load(&folder)?, "lookup", ["one"]),
            ErrorKind::Io,
            "outside the model's folder",
        );
    }
    Ok(())
}

/// With `TAPEFLOW_BLESS` set, this writes the page.
#[test]
fn the_page_of_supported_ops_is_that_of_the_import_table() {
    let ops: Vec<_> = supported_ops().collect();
    let mut page = format!(
        "# Supported ops\n\nThese {} ops of TensorFlow can be imported. \
         A test writes this page from the import\ntable: \
         `TAPEFLOW_BLESS=1 cargo test --test files supported_ops`.\n",
        ops.len()
    );
    for letter in ops.chunk_by(|a, b| a[..1] == b[..1]) {
        let mut width = 0;
        for op in letter {
            let separator = if width == 0 {
                "\n"
            } else if width + op.len() < 97 {
                ", "
            } else {
                ",\n"
            };
            width = if separator == ", " { width + 2 } else { 0 } + op.len();
            page += &format!("{separator}{op}");
        }
        page += "\n";
    }
    let path = fixture("../../../docs/supported-ops.md");
    if std::env::var_os("TAPEFLOW_BLESS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert_eq!(fs::read_to_string(path).unwrap().replace('\r', ""), page);
}
