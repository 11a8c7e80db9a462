//! Checking gradients against finite differences.

use crate::engine::error::ensure;
use crate::engine::op::{Origin, try_compose};
use crate::engine::random::stateless_uniform;
use crate::math::{conj, real};
use crate::{DType, ForwardAccumulator, GradientTape, Result, Tensor};
use crate::{add_n, complex, identity, or_zeros, reduce_sum};

type Function<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

const STEP: f64 = 1e-6;
const RELATIVE_TOLERANCE: f64 = 1e-6;
/// The error that rounding puts in a difference quotient, as a share of the function's value.
const ROUNDING: f64 = 32.0 * f64::EPSILON / STEP;

/// Checks the derivatives of `function` at `inputs`, up to `order`, against finite differences.
///
/// The inputs are `f64` or `complex128`, and should keep clear of kinks. Each is moved along a
/// fixed pseudo-random direction. The error names the order and the input that disagree.
///
/// ```
/// use tapeflow::{self as tf, Tensor, debugging::check_gradients};
///
/// let x = [tf::constant([0.5, 2.0])];
/// check_gradients(|x| Ok(tf::sin(&x[0])), &x, 3)?;
///
/// let wrong = |x: &[Tensor]| {
///     tf::custom_gradient(&x[0], |x| Ok((tf::sin(x), |dy: Tensor| Ok(dy))))
/// };
/// assert!(check_gradients(wrong, &x, 1).is_err());
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn check_gradients(
    function: impl Fn(&[Tensor]) -> Result<Tensor>,
    inputs: &[Tensor],
    order: usize,
) -> Result<()> {
    check_both_modes(&function, inputs, order, 0)
}

/// As [`check_gradients`], and in forward mode too up to `forward_order`.
#[track_caller]
pub(crate) fn check_both_modes(
    function: Function,
    inputs: &[Tensor],
    order: usize,
    forward_order: usize,
) -> Result<()> {
    try_compose("CheckGradients", [], |[]| {
        ensure!(order > 0 && !inputs.is_empty(), InvalidArgument, "there is nothing to check");
        for input in inputs {
            let dtype = input.spec()?.dtype;
            ensure!(
                dtype.real() == DType::F64,
                DType,
                "finite differences need f64 or complex128, not {dtype}"
            );
        }
        // The loss is not linear, so that the second order also varies the gradient that enters
        // each rule.
        let loss = |inputs: &[Tensor]| {
            let y = Origin::scope(None, || function(inputs))?;
            let y = crate::cast(
                &y,
                if y.dtype().is_complex() { DType::Complex128 } else { DType::F64 },
            );
            Ok(dot(&direction(&y, [0, 0]), &y) + dot(&(direction(&y, [0, 1]) * &y), &y) / 4)
        };
        check_from(1, [order, forward_order], &loss, inputs)
    })
}

/// Checks the gradient of a real scalar `loss`, which is a derivative of order `order - 1`.
fn check_from(
    order: usize,
    [last, last_forward]: [usize; 2],
    loss: Function,
    inputs: &[Tensor],
) -> Result<()> {
    let directions: Vec<_> =
        inputs.iter().enumerate().map(|(i, input)| direction(input, [order, i])).collect();
    let slopes = |inputs: &[Tensor]| -> Result<Vec<Tensor>> {
        let (tape, inputs) = (GradientTape::new(), inputs.iter().map(identity).collect::<Vec<_>>());
        tape.watch(&inputs);
        let gradients = tape.gradient(loss(&inputs)?, or_zeros(&inputs))?;
        Ok(gradients
            .iter()
            .zip(&directions)
            .map(|(gradient, direction)| dot(gradient, direction))
            .collect())
    };

    for (index, slope) in slopes(inputs)?.iter().enumerate() {
        let loss_at = |step: f64| {
            let mut moved = inputs.to_vec();
            moved[index] += &directions[index] * step;
            loss(&moved)?.scalar::<f64>()
        };
        let (ahead, behind) = (loss_at(STEP)?, loss_at(-STEP)?);
        let measured = (ahead - behind) / (2.0 * STEP);
        let forward = || {
            let accumulator = ForwardAccumulator::new(&inputs[index], &directions[index])?;
            let loss = loss(inputs)?;
            accumulator.jvp(or_zeros(&loss))
        };
        for slope in [Some(slope.clone()), (order <= last_forward).then(forward).transpose()?]
            .into_iter()
            .flatten()
        {
            let slope = slope.scalar::<f64>()?;
            ensure!(
                (slope - measured).abs()
                    <= RELATIVE_TOLERANCE * measured.abs() + ROUNDING * ahead.abs(),
                InvalidArgument,
                "the derivative of order {order} along input {index} is {slope}, but finite \
                 differences give {measured}"
            );
        }
    }
    if order == last {
        return Ok(());
    }
    check_from(order + 1, [last, last_forward], &|inputs| Ok(add_n(slopes(inputs)?)), inputs)
}

fn direction(like: &Tensor, [order, index]: [usize; 2]) -> Tensor {
    let draw = |part| {
        stateless_uniform(like.dynamic_shape(), [order, 2 * index + part], -1, 1, DType::F64)
    };
    if like.dtype().is_complex() { complex(draw(0), draw(1)) } else { draw(0) }
}

/// The inner product, with a complex number counting as two real ones.
fn dot(a: &Tensor, b: &Tensor) -> Tensor {
    reduce_sum(if a.dtype().is_complex() { real(conj(a) * b) } else { a * b }, ..)
}
