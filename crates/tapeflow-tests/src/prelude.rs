//! What each module of tests imports.

pub use tapeflow::{self as tf, DType, ErrorKind, GradientTape, Result, Tensor, Variable, s};
use tapeflow::{IntoTensor, Literal};

/// An `f32` constant.
pub fn c(value: impl Literal) -> Tensor {
    tf::cast(value, DType::F32)
}

/// A trainable `f32` variable.
pub fn v(value: impl Literal) -> Variable {
    Variable::new(c(value)).unwrap()
}

/// A tape that watches `values`.
pub fn watching(values: impl tf::Nest) -> GradientTape<tf::Persistent> {
    let tape = GradientTape::persistent();
    tape.watch(values);
    tape
}

/// The derivative of `f` at `x`, from a fresh tape, if they are connected.
pub fn try_d(f: impl Fn(&Tensor) -> Tensor, x: &Tensor) -> Option<Tensor> {
    let tape = GradientTape::new();
    tape.watch(x);
    tape.gradient(f(x), tf::or_none(x)).unwrap()
}

/// The derivative of `f` at `x`, from a fresh tape.
pub fn d(f: impl Fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    try_d(f, x).expect("a gradient")
}

/// Checks the shape, and the values to 1e-6, or to 1e-12 in double precision.
#[track_caller]
pub fn assert_is(found: impl IntoTensor, expected: impl IntoTensor) {
    let (found, expected) = (found.into_tensor(), expected.into_tensor());
    assert_eq!(found.dims().unwrap(), expected.dims().unwrap());
    let tolerance =
        if matches!(found.dtype(), DType::F64 | DType::Complex128) { 1e-12 } else { 1e-6 };
    let widened = |x| tf::cast(x, DType::Complex128).to_vec::<tf::Complex<f64>>();
    let [found, expected] =
        [found, expected].map(|x| tf::device(tf::Device::Cpu, || widened(x)).unwrap());
    for (a, b) in found.iter().zip(&expected) {
        let is_close = b.is_finite() && (a - b).norm() <= tolerance * b.norm().max(1.0);
        assert!(
            a == b || a.is_nan() && b.is_nan() || is_close,
            "found {found:?}\nexpected {expected:?}"
        );
    }
}

/// Checks a list of scalar gradients, some of which may be missing.
#[track_caller]
pub fn assert_some<const N: usize>(
    found: impl AsRef<[Option<Tensor>]>,
    expected: [Option<i32>; N],
) {
    let value = |gradient: &Tensor| f64::from(gradient.scalar::<f32>().unwrap());
    let found: Vec<_> =
        found.as_ref().iter().map(|gradient| gradient.as_ref().map(value)).collect();
    assert_eq!(found, expected.map(|value| value.map(f64::from)));
}

/// Checks an error's kind, and that its message has `part`.
#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(part),
        "{:?}: {error}",
        error.kind()
    );
}
