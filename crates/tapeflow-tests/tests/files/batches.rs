//! Loaded models take many rows in batches only where that changes nothing.

use tapeflow::io::NamedTensors;
use tapeflow::layers::LSTM;
use tapeflow::saved_model::{Exporter, SavedModel};
use tapeflow::{Module, TensorSpec, nn};

use crate::prelude::*;
use crate::scratch;

const ROWS: usize = 12;

type Model<'a> = &'a dyn Fn(&Tensor) -> Tensor;

/// Whether `model`, on rows of shape [4, 3], is run in batches. Either way it must give the results
/// of one call.
fn is_batched(weights: &impl Module, model: Model) -> Result<bool> {
    let folder = scratch();
    Exporter::new(weights)
        .signature("f", [("x", TensorSpec::new(DType::F32, [-1, 4, 3]))], |inputs| {
            // This makes the rows too wide for one batch, and adds nothing.
            let bits = tf::cast(inputs["x"].slice(s![.., 0, ..1]), DType::F64);
            let wide = tf::broadcast_to(&bits, [bits.dynamic_shape()[0].clone(), 200_000.into()]);
            let nothing = tf::cast(wide.slice(s![.., ..1, tf::NewAxis]) * 0.0, DType::F32);
            Ok([("y", model(&(&inputs["x"] + nothing)))])
        })?
        .save(&folder)?;
    let loaded = SavedModel::load(&folder)?;
    let x = tf::random::stateless_uniform([ROWS, 4, 3], [1, 2], 0.1, 2, DType::F32);
    let (signature, inputs) = (loaded.signature("f")?, NamedTensors::from([("x", x)]));
    tf::random::set_seed(0);
    let expected = signature.call(&inputs)?.remove("y")?;
    tf::random::set_seed(0);
    let found = signature.call_in_batches(&inputs)?.remove("y")?;
    assert_eq!(found.spec()?, expected.spec()?);
    assert_is(tf::cast(found, DType::F32), tf::cast(expected, DType::F32));
    Ok(signature.gradient_batches(&inputs, "y")?.len() > 1)
}

fn count(x: &Tensor) -> Tensor {
    x.dynamic_shape()[0].to_tensor(DType::I32)
}

#[test]
fn independent_rows_are_taken_in_batches() -> Result<()> {
    let lstm = LSTM::new(3, 2)?;
    let models: &[Model] = &[
        &|x| nn::softmax(x * 2, -1),
        &|x| x - tf::reduce_mean(x, tf::keep_dims(1)),
        &|x| tf::matmul(x, tf::transpose(x, [0, 2, 1])),
        &|x| tf::transpose(x, [1, 0, 2]),
        &|x| tf::reshape(tf::tanh(tf::reshape(x, [-1, 3])), [-1, 12]),
        &|x| tf::concat([x.slice(s![.., 1..]), tf::reverse(x, 1)], 1),
        &|x| tf::cumsum(x, 1),
        &|x| tf::argmax(x, 2),
        &|x| tf::gather(c([[1, 2], [3, 4], [5, 6]]), tf::cast(x, DType::I32), 0),
        &|x| tf::fill(x.dynamic_shape(), 1f32) + x,
        &|x| lstm.call(x),
    ];
    for (place, model) in models.iter().enumerate() {
        assert!(is_batched(&lstm, model)?, "model {place}");
    }
    Ok(())
}

#[test]
fn rows_that_meet_or_are_counted_are_taken_at_once() -> Result<()> {
    let w = v(1);
    let models: &[Model] = &[
        &|x| x - tf::reduce_mean(x, 0),
        &|x| x / tf::reduce_max(x, ..),
        &|x| tf::reduce_sum(x, 0),
        &|x| nn::softmax(x, 0),
        &|x| tf::cumsum(x, 0),
        &|x| tf::reverse(x, 0),
        &|x| tf::argmax(x, 0),
        &|x| x.slice(s![1..]),
        &|x| x.slice(s![..;2]),
        &|x| x + x.slice(s![0]),
        &|x| x + x.slice(s![-1]),
        &|x| tf::concat([x, x], 0),
        &|x| tf::tile(x, [2, 1, 1]),
        &|x| tf::concat([x.slice(s![1..]), x.slice(s![..1])], 0),
        &|x| tf::reshape(x, [12, -1]),
        &|x| tf::reshape(tf::transpose(x, [1, 0, 2]), [-1, 12]),
        &|x| tf::matmul(x.slice(s![.., 0]), tf::transpose(x.slice(s![.., 0]), [1, 0])),
        &|x| tf::gather(x, tf::cast(x.slice(s![.., 0, 0]), DType::I32), 0),
        &|x| x / tf::cast(count(x), DType::F32),
        &|x| tf::fill(x.dynamic_shape(), tf::cast(count(x), DType::F32)) + x,
        &|x| x.slice(s![.., 0, 0]) + tf::cast(tf::range(0, count(x), 1), DType::F32),
        &|x| tf::cond(tf::greater(count(x), 8), || Ok(x * 2), || Ok(x * 3)).unwrap(),
        &|x| nn::dropout(x, 0.5),
        &|x| x + tf::random::stateless_uniform(x.dynamic_shape(), [3, 4], 0, 1, DType::F32),
        &|x| w.assign(x.slice(s![0, 0, 0])).map(|()| x * &w).unwrap(),
    ];
    for (place, model) in models.iter().enumerate() {
        assert!(!is_batched(&w, model)?, "model {place}");
    }
    Ok(())
}

#[test]
fn a_session_takes_independent_rows_in_batches() -> Result<()> {
    const WIDTH: usize = 1 << 19;
    let graph = tf::Graph::new();
    let (x, y) = graph.build(|| {
        let x = tf::placeholder("x", DType::F32, [-1, 1]);
        let y = tf::reduce_mean(tf::matmul(&x, tf::ones([1, WIDTH], DType::F32)), 1);
        Ok((x, y))
    })?;
    let (session, rows) = (tf::Session::new(&graph), tf::range(0f32, ROWS as f32, 1f32));
    let feed = tf::reshape(&rows, [-1, 1]);
    let (found, profile) = tf::profiler::profile(|| session.run_in_batches(&[y], &[(&x, &feed)]));
    assert_is(&found?[0], rows);
    let products = profile.ops().iter().find(|op| op.name == "MatMul").unwrap();
    assert!(products.calls > 1);
    Ok(())
}
