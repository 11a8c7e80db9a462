//! Newton's method on Rosenbrock's function, whose minimum is at (1, 1).
//!
//! The whole search, with its Hessians and its test for the end, is one traced function.

use tapeflow::{self as tf, GradientTape, Tensor, s};

fn rosenbrock(point: &Tensor) -> Tensor {
    let (x, y) = (point.slice(s![0]), point.slice(s![1]));
    tf::square(1.0 - &x) + 100.0 * tf::square(y - tf::square(x))
}

fn gradient(point: &Tensor) -> tf::Result<Tensor> {
    let tape = GradientTape::new();
    tape.watch(point);
    tape.gradient(rosenbrock(point), point)
}

/// Solves two equations by Cramer's rule.
fn solve(matrix: &Tensor, right: &Tensor) -> Tensor {
    let cross = |a: &Tensor, b: &Tensor| tf::reduce_sum(a * tf::reverse(b, 0) * [1.0, -1.0], ..);
    let (first, second) = (matrix.slice(s![.., 0]), matrix.slice(s![.., 1]));
    tf::stack([cross(right, &second), cross(&first, right)], 0) / cross(&first, &second)
}

/// The number of steps, and the point that they reach.
fn minimize(start: Tensor) -> tf::Result<(Tensor, Tensor)> {
    tf::while_loop(
        (tf::constant(0), start),
        |(steps, point)| {
            Ok(tf::logical_and(
                tf::less(steps, 50),
                tf::greater(tf::norm(gradient(point)?, ..), 1e-10),
            ))
        },
        |(steps, point)| {
            let hessian = tf::hessian(|| Ok(rosenbrock(&point)), &point)?;
            Ok((steps + 1, &point - solve(&hessian, &gradient(&point)?)))
        },
    )
}

fn main() -> tf::Result<()> {
    let (steps, point) = tf::function(minimize).call(tf::constant([-1.2, 1.0]))?;
    println!("minimum at {point:.6} after {steps} steps");
    Ok(())
}

#[test]
fn a_few_steps_reach_the_minimum() -> tf::Result<()> {
    let (steps, point) = tf::function(minimize).call(tf::constant([-1.2, 1.0]))?;
    assert!(steps.scalar::<i32>()? < 10);
    tf::debugging::assert_near(point, [1.0, 1.0], 1e-9, "the minimum")
}
