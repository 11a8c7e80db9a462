//! A physics-informed network for Burgers' equation, `u_t + u u_x = ν u_xx`.
//!
//! It learns from the equation, and from the values at the start and on the two edges. Those are
//! taken from a travelling front that solves the equation exactly, against which the inside is then
//! measured.

use tapeflow::layers::Dense;
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{self as tf, DType, GradientTape, Module, Tensor, random};

const VISCOSITY: f64 = 0.1;
const STEPS: usize = 3000;

fn exact(x: &Tensor, t: &Tensor) -> Tensor {
    0.5 - 0.5 * tf::tanh((x - 0.5 * t) / (4.0 * VISCOSITY))
}

fn predict(layers: &[Dense], x: &Tensor, t: &Tensor) -> Tensor {
    let first = layers[0].call(tf::concat([x, t], 1));
    layers[1..].iter().fold(first, |hidden, layer| layer.call(tf::tanh(hidden)))
}

/// By how much the network misses the equation.
fn residual(layers: &[Dense], x: &Tensor, t: &Tensor) -> tf::Result<Tensor> {
    let tape = GradientTape::persistent().watch_accessed_variables(false);
    tape.watch([x, t]);
    let u = predict(layers, x, t);
    let [u_x, u_t] = tape.gradient(&u, [x, t])?;
    let u_xx = tape.gradient(&u_x, x)?;
    Ok(u_t + u * u_x - VISCOSITY * u_xx)
}

/// Trains, and returns the largest error at 2,000 points of `-1 < x < 1`, `0 < t < 1`.
fn solve() -> tf::Result<f32> {
    random::set_seed(0);
    let layers = [Dense::new(2, 24)?, Dense::new(24, 24)?, Dense::new(24, 1)?];
    let variables = layers.trainable_variables();
    let adam = Adam::new(&variables, 1e-2)?;
    let points =
        |count: usize| [-1.0, 0.0].map(|low| random::uniform([count, 1], low, 1.0, DType::F32));

    // The points are drawn inside the function, and so are new at each call.
    let step = tf::function(|()| {
        let ([x, t], [edge_x, edge_t]) = (points(128), points(32));
        let known_x = tf::concat([&edge_x, &tf::sign(&edge_x)], 0);
        let known_t = tf::concat([&tf::zeros_like(&edge_t), &edge_t], 0);

        let tape = GradientTape::new();
        let misfit = predict(&layers, &known_x, &known_t) - exact(&known_x, &known_t);
        let errors = tf::concat([residual(&layers, &x, &t)?, misfit], 0);
        adam.apply(&tape.gradient(tf::reduce_mean(tf::square(errors), ..), &variables)?)
    });
    for done in 0..STEPS {
        adam.set_learning_rate(1e-2 * (1.0 - done as f64 / STEPS as f64))?;
        step.call(())?;
    }

    let [x, t] = points(2000);
    tf::reduce_max(tf::abs(predict(&layers, &x, &t) - exact(&x, &t)), ..).scalar()
}

fn main() -> tf::Result<()> {
    println!("largest error against the exact solution {:.4}", solve()?);
    Ok(())
}

#[test]
fn the_network_finds_the_front() -> tf::Result<()> {
    assert!(solve()? < 0.02);
    Ok(())
}
