//! L-BFGS and the ODE solver, against minima and solutions that are known in closed form.

use tapeflow::Complex;
use tapeflow::debugging::assert_near;
use tapeflow::solvers::{DormandPrince, Lbfgs};

use crate::prelude::*;

/// Its minimum is 0, where every element is 1.
fn rosenbrock(x: Tensor) -> Result<Tensor> {
    let (before, after) = (x.slice(s![..-1]), x.slice(s![1..]));
    Ok(tf::reduce_sum(tf::square(1 - &before) + 100 * tf::square(after - tf::square(before)), ..))
}

#[test]
fn lbfgs_follows_a_curved_valley_eagerly_and_traced() -> Result<()> {
    let search = |start| {
        let found = Lbfgs::default().minimize(rosenbrock, start)?;
        Ok([found.position, found.has_converged, found.iterations])
    };
    let start = tf::constant([-1.2, 1.0, -1.2, 1.0, 0.0, 2.0]);
    for [position, has_converged, iterations] in
        [search(start.clone())?, tf::function(search).call(start)?]
    {
        assert_near(position, 1, 1e-8, "the minimum")?;
        assert!(has_converged.scalar::<bool>()? && iterations.scalar::<i64>()? < 100);
    }
    Ok(())
}

#[test]
fn lbfgs_takes_a_structure_and_steps_back_from_where_the_function_is_not_defined() -> Result<()> {
    let function =
        |(a, b): (Tensor, Tensor)| Ok(tf::reduce_sum(&a * 50 - tf::log(a), ..) + tf::square(b - 3));
    let found = Lbfgs::default().tolerance(1e-3).minimize(function, (c([[0.5], [0.1]]), c(0)))?;
    assert!(found.has_converged.scalar::<bool>()?);
    assert_near(found.position.0, [[0.02], [0.02]], 1e-5, "the first")?;
    assert_near(found.position.1, 3, 1e-3, "the second")
}

#[test]
fn lbfgs_says_when_it_has_not_converged() -> Result<()> {
    let found = Lbfgs::default().max_iterations(3).minimize(rosenbrock, c([-1.2, 1.0]))?;
    assert!(!found.has_converged.scalar::<bool>()? && found.value.scalar::<f32>()? < 24.2);
    let nowhere = Lbfgs::default().minimize(|x: Tensor| Ok(tf::sqrt(x)), c(-1))?;
    assert!(!nowhere.has_converged.scalar::<bool>()?);
    assert_is(nowhere.position, -1);
    let level = Lbfgs::default().minimize(|x: Tensor| Ok(x * 0.0 + f32::NAN), c(1))?;
    assert!(!level.has_converged.scalar::<bool>()?);
    Ok(())
}

#[test]
fn lbfgs_refuses_senseless_requests() {
    let solver = Lbfgs::default();
    assert_fails(solver.minimize(Ok, c([1, 2])), ErrorKind::Shape, "a scalar");
    assert_fails(solver.minimize(|x| Ok(tf::cast(x, DType::F64)), c(1)), ErrorKind::DType, "Lbfgs");
    assert_fails(
        solver.memory(usize::MAX).minimize(Ok, c(1)),
        ErrorKind::InvalidArgument,
        "memory",
    );
}

#[test]
fn a_gradient_through_a_minimum_is_an_error_even_if_the_search_started_there() -> Result<()> {
    for start in [0, 3] {
        let (a, solver) = (c(3), Lbfgs::default().max_iterations(usize::MAX));
        let tape = watching(&a);
        let found = solver.minimize(|x: Tensor| Ok(tf::square(x - &a)), c(start))?;
        assert_is(&found.position, 3);
        assert_fails(
            tape.gradient(found.position + &a, &a),
            ErrorKind::NoGradient,
            "a minimum has no",
        );
    }
    Ok(())
}

#[test]
fn lbfgs_leaves_variables_at_the_minimum_or_after_an_error_as_they_were() -> Result<()> {
    let variables = [Variable::new([0.0, 0.0])?, Variable::new(0.0)?];
    let (x, y) = (tf::constant([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]), [5.0, 2.0, 4.0]);
    let loss = || Ok(tf::nn::l2_loss(tf::reduce_sum(&x * &variables[0], 1) + &variables[1] - y));
    let picky =
        || tf::debugging::assert_equal(&variables[1], 0, "it has moved").and_then(|()| loss());
    assert_fails(
        Lbfgs::default().minimize_variables(picky, &variables),
        ErrorKind::AssertionFailed,
        "moved",
    );
    assert_is(&variables[0], [0, 0]);

    tf::function(|()| Ok(Lbfgs::default().minimize_variables(loss, &variables)?.value)).call(())?;
    assert_near(&variables[0], [2.0, -1.0], 1e-7, "the slopes")?;
    assert_near(&variables[1], 3, 1e-7, "the offset")
}

#[test]
fn the_solver_keeps_to_its_tolerance_forwards_and_backwards() -> Result<()> {
    let spin = |t: &Tensor, y: &Tensor| Ok(y * tf::complex(0, t * 2));
    for times in [[0.0, 0.5, 0.5, 4.0], [0.0, -1.0, -3.0, 2.0]] {
        let solver = DormandPrince::default().tolerances(1e-11, 1e-11);
        let found = tf::function(|times| solver.solve(spin, Complex::new(1.0, 0.0), times))
            .call(tf::constant(times))?;
        assert_near(found, tf::exp(tf::complex(0, tf::square(times))), 1e-8, "the solution")?;
    }
    Ok(())
}

#[test]
fn the_solution_has_derivatives_for_its_start_its_times_and_the_equation() -> Result<()> {
    // It is `start * exp(rate * (end - begin))`.
    let derivatives = |x: Tensor| {
        let [start, rate, begin, end] =
            [0, 1, 2, 3].map(|index| move |x: &Tensor| x.slice(s![index]));
        let solved = |x: &Tensor| {
            let (solver, rate) = (DormandPrince::default().tolerances(1e-10, 1e-10), rate(x));
            Ok(solver
                .solve(|_, y| Ok(y * &rate), start(x), tf::stack([begin(x), end(x)], 0))?
                .slice(s![1]))
        };
        let exact = |x: &Tensor| Ok(start(x) * tf::exp(rate(x) * (end(x) - begin(x))));
        let both = |f: &dyn Fn(&Tensor) -> Result<Tensor>| {
            let slope = tf::expand_dims(d(|x| f(x).unwrap(), &x), 0);
            tf::hessian(|| f(&x), &x).map(|hessian| tf::concat([slope, hessian], 0))
        };
        Ok(both(&solved)? - both(&exact)?)
    };
    let x = tf::constant([2.0, -0.7, 0.5, 2.0]);
    assert_near(derivatives(x.clone())?, 0, 1e-5, "eagerly")?;
    assert_near(tf::function(derivatives).call(x)?, 0, 1e-5, "traced")
}

#[test]
fn a_solution_at_rest_has_the_right_derivatives() -> Result<()> {
    type Equation = fn(&Tensor, &Tensor, &Tensor) -> Tensor;
    // Each starts at `level`, which is at rest for a `k` of 0.
    let cases: [(Equation, f64, f64, f64); 4] = [
        (|_, y, k| k - y, 0.0, 10.0, 1.0 - (-10f64).exp()),
        (|_, y, k| k + 1 - y, 1.0, 3000.0, 1.0),
        (|_, y, k| (k - y) * 100, 0.0, 0.02, 1.0 - (-2f64).exp()),
        (|t, _, k| k * tf::cos(t * 5), 0.0, 10.0, 50f64.sin() / 5.0),
    ];
    for dtype in [DType::F32, DType::F64] {
        for (equation, level, end, expected) in cases {
            let last = |k: &Tensor| {
                let equation = |t: &Tensor, y: &Tensor| Ok(equation(t, y, k));
                let y =
                    DormandPrince::default().solve(equation, tf::cast(level, dtype), [0.0, end]);
                y.unwrap().slice(s![1])
            };
            let slope = tf::function(|k: Tensor| Ok(d(last, &k))).call(tf::zeros([], dtype))?;
            assert_near(slope, expected, 1e-3, "the derivative")?;
        }
    }
    Ok(())
}

#[test]
fn a_time_that_is_listed_twice_has_a_derivative_in_each_place() -> Result<()> {
    let times = tf::constant([0.0, 1.0, 1.0]);
    let last = |times: &Tensor| {
        DormandPrince::default().solve(|_, y| Ok(-y), 1.0, times).unwrap().slice(s![2])
    };
    assert_near(d(last, &times) * 1f64.exp(), [1.0, 0.0, -1.0], 1e-4, "the derivatives")
}

#[test]
fn late_times_in_single_precision_lose_no_accuracy() -> Result<()> {
    for first in [1e4, 1e5] {
        let y = DormandPrince::default().solve(|_, y| Ok(-y), c([1, 0]), [first, first + 1.0])?;
        assert_near(y.slice(s![1]), [(-1f32).exp(), 0.0], 2e-6, "the decay")?;
    }
    let at_rest = DormandPrince::default().solve(|_, y| Ok(-y), c(0), [1e6, 1e6 + 1.0])?;
    assert_is(at_rest, [0, 0]);
    Ok(())
}

#[test]
fn a_refused_step_that_is_not_finite_leaves_the_gradient_alone() -> Result<()> {
    // A tank drains as `(sqrt(start) - t / 2)²`, and long trial steps take the root of a negative.
    let level = |start: &Tensor| {
        let solver = DormandPrince::default().tolerances(1e-4, 1e-4);
        solver.solve(|_, y| Ok(-tf::sqrt(y)), start, [0.0, 1.99]).unwrap().slice(s![1])
    };
    let slope = tf::function(|start: Tensor| Ok(d(level, &start))).call(tf::constant(1.0))?;
    assert_near(slope, 0.005, 1e-3, "the gradient")
}

#[test]
fn a_solution_that_is_not_finite_is_an_error() {
    let solve =
        |end: f64| DormandPrince::default().max_steps(300).solve(|_, y| Ok(y * y), 1.0, [0.0, end]);
    assert_near(solve(0.5).unwrap(), [1.0, 2.0], 1e-5, "before the pole").unwrap();
    assert_fails(solve(2.0), ErrorKind::InvalidArgument, "run out of steps");
    let wrong = DormandPrince::default().solve(|_, y| Ok(tf::stack([y, y], 0)), 1.0, [0.0, 1.0]);
    assert_fails(wrong, ErrorKind::Shape, "the equation's slope");
}
