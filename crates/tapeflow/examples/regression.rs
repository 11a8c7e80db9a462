//! Linear regression in the manner of TensorFlow 1: build a graph, then run it in a session.
//!
//! The data lie near `y = 2 x₀ - 3 x₁ + 0.5`.

use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::{self as tf, DType, Graph, Session, Tensor, Variable, random};

/// The weights and the bias that are found.
fn fit() -> tf::Result<[Tensor; 2]> {
    let graph = Graph::new();
    let (x, y, parameters, train) = graph.build(|| {
        let x = tf::placeholder("x", DType::F32, [-1, 2]);
        let y = tf::placeholder("y", DType::F32, [-1, 1]);
        let parameters = [Variable::new([[0f32], [0.0]])?, Variable::new(0f32)?];

        let loss =
            tf::reduce_mean(tf::square(tf::matmul(&x, &parameters[0]) + &parameters[1] - &y), ..);
        let sgd = Sgd::new(&parameters, 0.1)?;
        let train = tf::group(|| sgd.apply(&tf::gradients(&loss, &parameters)?))?;
        Ok((x, y, parameters, train))
    })?;

    let session = Session::new(&graph);
    session.run(graph.global_variables_initializer(), &[])?;
    random::set_seed(0);
    for _ in 0..200 {
        let inputs = random::normal([64, 2], 0.0, 1.0, DType::F32);
        let targets =
            tf::matmul(&inputs, [[2.0], [-3.0]]) + random::normal([64, 1], 0.5, 0.01, DType::F32);
        session.run(&train, &[(&x, &inputs), (&y, &targets)])?;
    }
    session.run(&parameters, &[])
}

fn main() -> tf::Result<()> {
    let [weights, bias] = fit()?;
    println!("weights {:.2}, bias {bias:.2}", tf::squeeze(weights, 1));
    Ok(())
}

#[test]
fn the_line_is_found() -> tf::Result<()> {
    let [weights, bias] = fit()?;
    tf::debugging::assert_near(weights, [[2.0], [-3.0]], 0.005, "the weights")?;
    tf::debugging::assert_near(bias, 0.5, 0.005, "the bias")
}
