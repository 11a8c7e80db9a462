//! What `train` makes of a model's last layer, and of numbers that are not finite.

use tapeflow::saved_model::Exporter;
use tapeflow::{self as tf, DType, Tensor, TensorSpec, Variable, nn};

use crate::Shell;

const TRAIN: &str = "train model --data data.npz --labels y --optimizer sgd --output new --force";

/// Saves `model(x, w)`, for rows `x` of one number.
fn save(shell: &Shell, w: &[f32], model: impl Fn(&Tensor, Tensor) -> Tensor) -> tf::Result<()> {
    let weights = std::collections::BTreeMap::from([("w", Variable::new(w.to_vec())?)]);
    Exporter::new(&weights)
        .signature("f", [("x", TensorSpec::new(DType::F32, [-1, 1]))], |inputs| {
            Ok([("y", model(&inputs["x"], weights["w"].value()))])
        })?
        .save(shell.path("model"))
}

fn put(shell: &Shell, name: &str, x: &[f32], y: impl tf::IntoTensor) {
    shell.put(name, [("x", tf::reshape(x.to_vec(), [-1, 1])), ("y", y.into_tensor())]);
}

fn weights(shell: &Shell) -> Vec<f64> {
    shell.get("new", "w/.ATTRIBUTES/VARIABLE_VALUE")
}

#[test]
fn a_saturated_output_moves_by_the_gradient_of_its_logits() -> tf::Result<()> {
    let shell = Shell::new();
    let step = |loss: &str, y: Tensor| {
        put(&shell, "data.npz", &[1.0], y);
        let text = shell.succeeds(&format!("{TRAIN} --learning-rate 1 --loss {loss}"));
        (text.split([' ', ',']).nth(3).unwrap().parse::<f64>().unwrap(), weights(&shell))
    };
    // Each is wrong by a probability of 1, which is then its gradient.
    for half in [false, true] {
        let last = |x| if half { tf::cast(x, DType::F16) } else { x };
        save(&shell, &[200.0, -200.0], |x, w| last(nn::softmax(x * w, -1)))?;
        let expected = (400.0, vec![199.0, -199.0]);
        assert_eq!(step("sparse-cross-entropy", tf::constant([1])), expected);
        assert_eq!(step("cross-entropy", tf::constant([[0, 1]])), expected);
        assert_eq!(step("binary-cross-entropy", tf::constant([[0, 1]])), expected);

        save(&shell, &[200.0], |x, w| tf::reshape(last(tf::sigmoid(x * w)), [-1]))?;
        assert_eq!(step("binary-cross-entropy", tf::constant([false])), (200.0, vec![199.0]));
    }
    Ok(())
}

#[test]
fn a_loss_that_does_not_suit_the_output_is_refused() -> tf::Result<()> {
    let shell = Shell::new();
    let refused = |loss: &str, part| shell.fails(&format!("{TRAIN} --loss {loss}"), part);
    put(&shell, "data.npz", &[1.0, 2.0], [0, 0]);
    save(&shell, &[0.1], |x, w| tf::sigmoid(x * w))?;
    refused("cross-entropy", "use binary-cross-entropy");
    refused("sparse-cross-entropy", "use binary-cross-entropy");
    refused("binary-cross-entropy --from-logits", "leave out --from-logits");
    refused("mse --from-logits", "is for the cross-entropies");
    save(&shell, &[0.1], |x, w| nn::softmax(x * w, -1))?;
    refused("binary-cross-entropy", "a softmax of one class");
    // Logits that happen to lie between 0 and 1.
    save(&shell, &[0.1], |x, w| x * 0.1 + w)?;
    refused("binary-cross-entropy", "add --from-logits");

    save(&shell, &[0.1, 0.2], |x, w| nn::softmax(x * w, -1))?;
    refused("sparse-cross-entropy --from-logits", "leave out --from-logits");
    refused("cross-entropy", "take sparse-cross-entropy");
    put(&shell, "data.npz", &[1.0, 2.0], [0, 2]);
    refused("sparse-cross-entropy", "a whole number in 0..2 in row 1");
    put(&shell, "data.npz", &[1.0, 2.0], [0, 1]);
    save(&shell, &[0.1, 0.2], |x, w| x * w)?;
    refused("sparse-cross-entropy", "add --from-logits");
    Ok(())
}

#[test]
fn rows_that_are_not_finite_are_named() -> tf::Result<()> {
    let shell = Shell::new();
    let refused = |options: &str, part| {
        shell.fails(&format!("{TRAIN} --loss mse --batch-size 2 --no-shuffle {options}"), part);
    };
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    // The comparison hides a NaN from the loss and from the gradient.
    save(&shell, &[1.0], |x, w| tf::select(tf::greater(x, 0), x, 0) * w)?;
    put(&shell, "data.npz", &[1.0, 1.0, nan, 1.0, nan, nan], [0; 6]);
    refused("", "the input \"x\" in \"data.npz\" holds NaN in rows 2, 4 to 5");
    put(&shell, "data.npz", &[1.0, 1.0, 1.0], [0.0, 0.0, nan]);
    refused("", "the labels \"y\" of \"data.npz\" hold NaN or an infinity in row 2");

    put(&shell, "data.npz", &[1.0, 1.0, 1.0], [0; 3]);
    for (value, part) in [(nan, "\"v.npz\" holds NaN in row 2"), (infinity, "infinity in row 2")] {
        put(&shell, "v.npz", &[1.0, 1.0, value], [0; 3]);
        refused("--validation v.npz", part);
    }

    // Only the gradient is spoilt.
    save(&shell, &[1.0], |x, w| tf::select(tf::math::is_nan(x), 0, x * w))?;
    put(&shell, "data.npz", &[1.0, 1.0, 1.0, nan, 1.0], [0; 5]);
    refused("", "no longer finite after step 2");
    refused("", "holds NaN or an infinity in row 3");
    Ok(())
}

#[test]
fn a_model_may_take_nan_for_a_missing_value() -> tf::Result<()> {
    let shell = Shell::new();
    save(&shell, &[1.0], |x, w| tf::select(tf::math::is_nan(x), 2, x) * w)?;
    put(&shell, "data.npz", &[1.0, f32::NAN], [0, 0]);
    shell.succeeds(&format!("{TRAIN} --loss mse --learning-rate 0.125"));
    assert_eq!(weights(&shell), [1.0 - 0.125 * 5.0]);
    Ok(())
}

#[test]
fn a_label_that_is_rounded_past_one_counts_as_one() -> tf::Result<()> {
    let shell = Shell::new();
    save(&shell, &[0.0], |x, w| x * w)?;
    put(&shell, "data.npz", &[1.0], [1.0005]);
    shell.succeeds(&format!("{TRAIN} --loss binary-cross-entropy --from-logits --learning-rate 1"));
    assert_eq!(weights(&shell), [0.5]);
    Ok(())
}
