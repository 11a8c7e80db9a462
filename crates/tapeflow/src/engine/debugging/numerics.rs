//! Finding the op that makes the first NaN or infinity.

use std::marker::PhantomData;

use crate::engine::context::{self, is_checking_numerics};
use crate::engine::error::ensure;
use crate::engine::tensor::Wide;
use crate::{Result, Tensor};

/// Makes any op on this thread fail if its result holds a NaN or an infinity, until the guard is
/// dropped. The error names the op and its line, in the forward and the backward pass alike. An
/// update that puts a NaN or an infinity in a variable is reported too, after it has been made.
///
/// ```
/// # use tapeflow as tf;
/// let _checking = tf::debugging::enable_check_numerics();
/// let x = tf::Variable::new(0.0f32)?;
///
/// let tape = tf::GradientTape::new();
/// let y = tf::sqrt(&x);
/// let error = tape.gradient(&y, &x).unwrap_err();
///
/// assert!(error.to_string().contains("in the gradient of Sqrt"));
/// # Ok::<(), tf::Error>(())
/// ```
pub fn enable_check_numerics() -> CheckNumerics {
    context::flags(|flags| flags.numerics_guards.update(|count| count + 1));
    CheckNumerics { _same_thread: PhantomData }
}

/// The guard of [`enable_check_numerics`].
#[derive(Debug)]
#[must_use = "the checks end when this is dropped"]
pub struct CheckNumerics {
    _same_thread: PhantomData<*const ()>,
}

impl Drop for CheckNumerics {
    fn drop(&mut self) {
        context::flags(|flags| flags.numerics_guards.update(|count| count - 1));
    }
}

/// Fails if the checks are on and one of an op's `outputs` is not finite.
#[inline]
pub(crate) fn inspect(outputs: &[Tensor]) -> Result<()> {
    if is_checking_numerics() { check_finite(outputs) } else { Ok(()) }
}

#[cold]
pub(crate) fn check_finite(outputs: &[Tensor]) -> Result<()> {
    for output in outputs.iter().filter(|output| output.dtype().is_differentiable()) {
        for (index, value) in output.widened()?.enumerate() {
            let value = match value {
                Wide::Complex(z) if z.re.is_finite() => z.im,
                other => other.real(),
            };
            ensure!(value.is_finite(), NotFinite, "element {index} of the result is {value}");
        }
    }
    Ok(())
}
